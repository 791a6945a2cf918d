"""Rewrites the tables of docs/benchmarks.md and the README's chart from benchmarks/results/."""

import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
CHARTED = [
    "AdamW fp32 gpt2-1.5b",
    "AdamW bf16 gpt2-1.5b",
    "clip + AdamW fp32 gpt2-1.5b",
    "AdamW + master bf16 gpt2-1.5b",
    "AdamW fp32 resnet50",
    "AdamW fp32 lora-448",
    "AdamW fp32 tiny-2000",
]


def read(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def figure(value: float | str | None) -> str:
    return f"{value:#.3g}".rstrip(".") if isinstance(value, float) and value < 999 else f"{value or 'missing'}"


def step_cells(row: dict[str, Any]) -> dict[str, str]:
    ours = row["ms"]["opforge"]
    peers = (
        f"{name} {figure(ms)}" + (f" ({ms / ours:.2f}x)" if ms else "")
        for name, ms in row["ms"].items()
        if name != "opforge"
    )
    return {
        "case": row["case"],
        "opforge, ms": figure(ours),
        "over the floor": f"{ours / row['floor']:.2f}x",
        "peers, ms (their time over ours)": ", ".join(peers),
    }


def load_cells(row: dict[str, Any]) -> dict[str, str]:
    return {"cache": row["case"]} | {f"{name}, s": figure(seconds) for name, seconds in row["seconds"].items()}


def training_cells(row: dict[str, Any]) -> dict[str, str]:
    rounds = row["step_ms_by_round"]
    return {
        "model, batch x length": row["workload"],
        "optimizer": row["optimizer"],
        "whole step, ms (range)": f"{row['step_ms']:.1f} ({min(rounds):.1f} to {max(rounds):.1f})",
        "clip and update, ms": figure(row["update_ms"]),
        "peak, MiB": f"{row['peak_mib']:,.0f}",
    }


def compact_cells(row: dict[str, Any]) -> dict[str, str]:
    headings = ["ms", "floor, ms", "over its floor", "bytes a parameter", "first step, s"]
    if "failure" in row:
        cells = [row["failure"], "", "", "", ""]
    else:
        cells = [figure(row["ms"]), figure(row["floor"]), f"{row['ms'] / row['floor']:.2f}x", f"{row['bytes']:.2f}"]
        cells.append(figure(row["first_step_s"]) if "first_step_s" in row else "")
    return {"workload": row["case"], "optimizer": row["optimizer"]} | dict(zip(headings, cells, strict=True))


def quality_cells(row: dict[str, Any]) -> dict[str, str]:
    return {"gradients": row["case"]} | {name: figure(error) for name, error in row["error"].items()}


def llama_cells(row: dict[str, Any]) -> dict[str, str]:
    rounds, peak = row.get("ms_by_round"), row.get("peak_gib")
    time = row.get("failure") or f"{row['ms']:.1f} ({min(rounds):.1f} to {max(rounds):.1f})"
    return {
        "tokens": row["case"],
        "optimizer": row["optimizer"],
        "whole step, ms (range)": time,
        "peak, GiB": f"{peak:.2f}" if peak else "",
    }


CELLS = {
    "steps": step_cells,
    "loading": load_cells,
    "training": training_cells,
    "compact": compact_cells,
    "quality": quality_cells,
    "llama": llama_cells,
}
"""By the first word of a file's name in results/."""


def table(name: str) -> str:
    results = read(name)
    rows = list(map(CELLS[name.partition("-")[0]], results["rows"]))
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return f"{results['hardware']}:\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def with_tables(page: str) -> str:
    marked = r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda match: match[1] + table(match[2]) + match[3], page, flags=re.DOTALL)


def draw_chart() -> None:
    results = read("steps-h100")
    rows = {row["case"]: row for row in results["rows"]}
    chart = Figure(figsize=(8, 3.8), layout="constrained")
    axes = chart.subplots()
    for offset, (name, colour) in enumerate(
        {"opforge": "#d9480f", "torch fused": "#868e96", "DeepSpeed": "#ced4da"}.items()
    ):
        bars = [(at, rows[case]["ms"]) for at, case in enumerate(CHARTED) if rows[case]["ms"].get(name)]
        drawn = axes.barh(
            [at + (offset - 1) * 0.28 for at, _ in bars],
            [ms[name] / ms["torch fused"] for _, ms in bars],
            height=0.28,
            color=colour,
            label=name,
        )
        axes.bar_label(drawn, [f"{figure(ms[name])} ms" for _, ms in bars], padding=3, fontsize=7)
    axes.set_yticks(range(len(CHARTED)), CHARTED)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(xlabel="time of optimizer.step(), torch fused = 1 (shorter is better)", title=results["hardware"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    chart.savefig(DOCS / "step-times.png", dpi=120)


if __name__ == "__main__":
    page = DOCS / "benchmarks.md"
    page.write_text(with_tables(page.read_text()))
    draw_chart()
