extern "C" void axpy(float a, const float* x, float* y, long count) {
    for (long i = 0; i < count; ++i) y[i] += a * x[i];
}
