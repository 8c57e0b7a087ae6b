// AdamW and the gradient's norm, in one pass each. Tensors are contiguous matrices.
#include <math.h>

#include "arrays.h"

constexpr Size AT_REST = -2;

// An unused row's moments decay into denormal numbers and stay there, where each operation takes a hundred cycles.
struct WithoutDenormals {
    const unsigned before = _mm_getcsr();
    WithoutDenormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
    ~WithoutDenormals() { _mm_setcsr(before); }
};

constexpr Size AHEAD = 1024;  // floats: the CPU's own prefetching stops at the end of each page

extern "C" void row_norms(const Array& matrix, const Array& norms) {
    const Size width = matrix.size[1];
#pragma omp parallel if (matrix.size[0] * width > WORTH_THREADS)
    {
        const WithoutDenormals guard;
#pragma omp for schedule(guided)
        for (Size row = 0; row < matrix.size[0]; row++) {
            Floats squares{};
            for (Size i = 0; i < width; i += LANES) {
                __builtin_prefetch(matrix.at(row) + i + AHEAD, 0, 2);
                const Floats values = load(matrix.at(row) + i, width - i);
                squares += values * values;
            }
            *norms.at(row) = sqrtf(sum(squares));
        }
    }
}

// `places`, if given, maps each row to its row of `gradient`. A negative entry means no gradient, and `AT_REST` means
// that its moments are zero too. `rates` are 1 - beta, and `correction` is the root of 1 - beta2^step.
extern "C" void adamw(const Array& weights, const Array& gradient, const Array* places, const Array& means,
                      const Array& squares, float gradient_factor, float decay_factor, float mean_rate,
                      float square_rate, float correction, float step_size, float epsilon) {
    const Size width = weights.size[1];
#pragma omp parallel if (weights.size[0] * width > WORTH_THREADS)
    {
        const WithoutDenormals guard;
#pragma omp for schedule(guided)
        for (Size row = 0; row < weights.size[0]; row++) {
            const Size place = places ? *places->at<Size>(row) : row;
            float *weight = weights.at(row), *mean = means.at(row), *square = squares.at(row);
            if (place == AT_REST) {
                if (decay_factor != 1)
                    for (Size i = 0; i < width; i += LANES)
                        store(weight + i, load(weight + i, width - i) * decay_factor, width - i);
                continue;
            }
            const float* slope = place < 0 ? nullptr : gradient.at(place);
            for (Size i = 0; i < width; i += LANES) {
                const Size count = width - i;
                const Floats g = slope ? load(slope + i, count) * gradient_factor : Floats{};
                const Floats decayed = load(weight + i, count) * decay_factor;
                Floats m = load(mean + i, count), v = load(square + i, count);
                m += (g - m) * mean_rate, v += (g * g - v) * square_rate;
                store(mean + i, m, count);
                store(square + i, v, count);
                store(weight + i, decayed - step_size * m / (square_root(v) * (1 / correction) + epsilon), count);
            }
        }
    }
}
