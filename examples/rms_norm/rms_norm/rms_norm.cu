// These kernels compute what those of rms_norm.cpp do.
using opforge::Tensor;
using sum_t = opforge::opmath<scalar_t>;

// Each row has a block.
extern "C" __global__ void forward(Tensor<const scalar_t, 2> x, Tensor<const scalar_t, 1> weight, Tensor<scalar_t, 2> y,
                                   Tensor<sum_t, 1> scales, double eps) {
    const long long row = blockIdx.x, width = x.size(1);
    sum_t squares = 0;
    for (long long i = threadIdx.x; i < width; i += blockDim.x) squares += x(row, i) * x(row, i);
    const sum_t scale = rsqrt(opforge::block_sum(squares) / width + sum_t(eps));
    if (threadIdx.x == 0) scales(row) = scale;
    for (long long i = threadIdx.x; i < width; i += blockDim.x) y(row, i) = x(row, i) * scale * weight(i);
}

// Each row has a block.
extern "C" __global__ void backward_input(Tensor<const scalar_t, 2> grad_y, Tensor<const scalar_t, 2> x,
                                          Tensor<const scalar_t, 1> weight, Tensor<const sum_t, 1> scales,
                                          Tensor<scalar_t, 2> grad_x) {
    const long long row = blockIdx.x, width = x.size(1);
    sum_t along_x = 0;
    for (long long i = threadIdx.x; i < width; i += blockDim.x) along_x += grad_y(row, i) * weight(i) * x(row, i);
    const sum_t scale = scales(row), pull = opforge::block_sum(along_x) * scale * scale / width;
    for (long long i = threadIdx.x; i < width; i += blockDim.x) {
        grad_x(row, i) = scale * (grad_y(row, i) * weight(i) - pull * x(row, i));
    }
}

// A block of 32 x 8 threads has 32 columns, and each of its 8 warps takes every eighth row.
extern "C" __global__ void backward_weight(Tensor<const scalar_t, 2> grad_y, Tensor<const scalar_t, 2> x,
                                           Tensor<const sum_t, 1> scales, Tensor<scalar_t, 1> grad_weight) {
    __shared__ sum_t parts[8][32];
    const long long column = 32LL * blockIdx.x + threadIdx.x;
    sum_t sum = 0;
    for (long long row = threadIdx.y; row < x.size(0) && column < x.size(1); row += 8) {
        sum += grad_y(row, column) * x(row, column) * scales(row);
    }
    parts[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0 || column >= x.size(1)) return;
    for (int warp = 1; warp < 8; ++warp) sum += parts[warp][threadIdx.x];
    grad_weight(column) = sum;
}
