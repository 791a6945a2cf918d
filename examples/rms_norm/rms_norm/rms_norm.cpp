// y = x * scale * weight, where each row's scale is 1 / sqrt(mean(x^2) + eps).
using opforge::Tensor;
using sum_t = opforge::opmath<scalar_t>;

enum { ELEMENTS_PER_TASK = 32768, COLUMNS_AT_ONCE = 256 };

extern "C" void forward(Tensor<const scalar_t, 2> x, Tensor<const scalar_t, 1> weight, Tensor<scalar_t, 2> y,
                        Tensor<sum_t, 1> scales, double eps) {
    const long long width = x.size(1);
    opforge::parallel_for(x.size(0), ELEMENTS_PER_TASK / (width + 1), [=](long long row) {
        sum_t squares = 0;
#pragma omp simd reduction(+ : squares)  // This line allows another order of the terms, so that the sum is vectorized.
        for (long long i = 0; i < width; ++i) squares += x(row, i) * x(row, i);
        const sum_t scale = scales(row) = 1 / __builtin_sqrt(squares / width + eps);
        for (long long i = 0; i < width; ++i) y(row, i) = x(row, i) * scale * weight(i);
    });
}

extern "C" void backward_input(Tensor<const scalar_t, 2> grad_y, Tensor<const scalar_t, 2> x,
                               Tensor<const scalar_t, 1> weight, Tensor<const sum_t, 1> scales,
                               Tensor<scalar_t, 2> grad_x) {
    const long long width = x.size(1);
    opforge::parallel_for(x.size(0), ELEMENTS_PER_TASK / (width + 1), [=](long long row) {
        sum_t along_x = 0;
#pragma omp simd reduction(+ : along_x)
        for (long long i = 0; i < width; ++i) along_x += grad_y(row, i) * weight(i) * x(row, i);
        const sum_t scale = scales(row), pull = along_x * scale * scale / width;
        for (long long i = 0; i < width; ++i) grad_x(row, i) = scale * (grad_y(row, i) * weight(i) - pull * x(row, i));
    });
}

// A task sums whole columns, so the result does not depend on the number of threads.
extern "C" void backward_weight(Tensor<const scalar_t, 2> grad_y, Tensor<const scalar_t, 2> x,
                                Tensor<const sum_t, 1> scales, Tensor<scalar_t, 1> grad_weight) {
    opforge::parallel_for(x.size(1), ELEMENTS_PER_TASK / (x.size(0) + 1), [=](long long begin, long long end) {
        for (long long first = begin; first < end; first += COLUMNS_AT_ONCE) {
            const long long count = end - first < COLUMNS_AT_ONCE ? end - first : +COLUMNS_AT_ONCE;
            sum_t sums[COLUMNS_AT_ONCE] = {};
            for (long long row = 0; row < x.size(0); ++row) {
                for (long long i = 0; i < count; ++i) sums[i] += grad_y(row, first + i) * x(row, first + i) * scales(row);
            }
            for (long long i = 0; i < count; ++i) grad_weight(first + i) = sums[i];
        }
    });
}
