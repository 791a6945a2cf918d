// The entry points of one variant. A driver supplies OPFORGE_KERNEL and the functions named here.
#pragma once

#if OPFORGE_NEEDS_NORMS
#define OPFORGE_NORM_KERNELS(name, ...)                              \
    OPFORGE_KERNEL(name##_measure, each_chunk, measure_chunk<__VA_ARGS__>) \
    OPFORGE_KERNEL(name##_adapt, each_tensor, adapt_tensor<__VA_ARGS__>)
#else
#define OPFORGE_NORM_KERNELS(name, ...)
#endif

#define OPFORGE_DENSE_KERNELS(name, ...)                                         \
    OPFORGE_KERNEL(name##_prepare, each_tensor, prepare_tensor<__VA_ARGS__>)     \
    OPFORGE_KERNEL(name##_square_grads, each_chunk, square_grad_chunk<__VA_ARGS__>) \
    OPFORGE_KERNEL(name##_update, each_chunk, update_chunk<__VA_ARGS__>)         \
    OPFORGE_NORM_KERNELS(name, __VA_ARGS__)

#define OPFORGE_ROW_KERNELS(name, ...)                                           \
    OPFORGE_KERNEL(name##_prepare, each_tensor, prepare_tensor<__VA_ARGS__>)     \
    OPFORGE_KERNEL(name##_sum_tiles, each_chunk, sum_tiles_chunk<__VA_ARGS__>)   \
    OPFORGE_KERNEL(name##_square_grads, each_chunk, square_rows_chunk<__VA_ARGS__>) \
    OPFORGE_KERNEL(name##_update, each_chunk, update_rows_chunk<__VA_ARGS__>)
