// opforge::block_sum and block_max, for users' CUDA kernels. Every thread of the block calls them, and gets the result.
#pragma once

namespace opforge {
namespace reductions {
// The order depends only on the block's size: a tree within each warp, and then one warp after the other.
template <class Number, class Combine> inline Number over_block(Number value, Combine combine) {
    __shared__ Number of_warps[32];
    const unsigned thread_count = blockDim.x * blockDim.y * blockDim.z;
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const unsigned lane = thread % 32, from_this_warp_on = thread_count - (thread - lane);
    const unsigned lanes_present = from_this_warp_on < 32 ? (1u << from_this_warp_on) - 1 : ~0u;
    for (unsigned distance = 16; distance > 0; distance /= 2) {
        const Number other = __shfl_down_sync(lanes_present, value, distance);
        if (lane + distance < from_this_warp_on) value = combine(value, other);
    }
    if (lane == 0) of_warps[thread / 32] = value;
    __syncthreads();
    value = of_warps[0];
    for (unsigned warp = 1; 32 * warp < thread_count; ++warp) value = combine(value, of_warps[warp]);
    __syncthreads();  // The next call may overwrite of_warps only after every thread has read it.
    return value;
}
}  // namespace reductions

// The plus sign turns a 16-bit number into a float, and a narrow integer into an int.
template <class Number> inline auto block_sum(Number value) {
    return reductions::over_block(+value, [](auto left, auto right) { return left + right; });
}

// Like torch.max, this function passes a NaN on.
template <class Number> inline auto block_max(Number value) {
    return reductions::over_block(+value, [](auto left, auto right) { return left > right || left != left ? left : right; });
}
}  // namespace opforge
