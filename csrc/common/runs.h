// Equal row ids lie side by side once sorted, and one worker sums each such run in order. So that a row
// named thousands of times does not hold up the rest, whole tiles inside a run are summed beforehand.
#pragma once

enum { TILE = 64 };  // as in ops/runtime/rows.py

// The positions [begin, end) of one id. Those in [tiles_begin, tiles_end) are covered by tile sums.
struct Run {
    i64 begin, tiles_begin, tiles_end, end;
};

// The run that starts at `position`; empty if none starts there or its id is outside the table.
// Without ids the gradient is dense, and each position is its own row.
static inline Run run_at(OPFORGE_GLOBAL const int* ids, i64 count, i64 table_rows, i64 position) {
    Run none = {0, 0, 0, 0};
    if (position >= count) return none;
    i64 end = position + 1;
    if (ids) {
        int id = ids[position];
        if (id < 0 || id >= table_rows || (position > 0 && ids[position - 1] == id)) return none;
        i64 stride = 1;
        for (; end + stride <= count && ids[end + stride - 1] == id; stride *= 2) end += stride;
        for (stride /= 2; stride > 0; stride /= 2) {
            if (end + stride <= count && ids[end + stride - 1] == id) end += stride;
        }
    }
    i64 tiles_begin = (position + TILE - 1) / TILE * TILE, tiles_end = end / TILE * TILE;
    if (tiles_begin >= tiles_end) tiles_begin = tiles_end = end;
    return {position, tiles_begin, tiles_end, end};
}

// Whether the tile that starts at `position` lies inside one run.
static inline bool tile_starts_at(OPFORGE_GLOBAL const int* ids, i64 count, i64 position) {
    return ids && position % TILE == 0 && position + TILE <= count && ids[position] == ids[position + TILE - 1];
}
