extern "C" __global__ void axpy(float a, const float* x, float* y, long count) {
    long i = long(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < count) y[i] += a * x[i];
}
