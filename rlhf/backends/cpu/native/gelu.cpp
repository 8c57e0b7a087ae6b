// GELU: x times the standard normal CDF of x.
#include "arrays.h"

// The tail is formula 26.2.17 of Abramowitz and Stegun, which is within 1e-7.
template <class Number> static void gelu(const Number* inputs, const Number* upstream, Number* results, Size count) {
#pragma omp parallel for schedule(static) if (count > WORTH_THREADS)
    for (Size i = 0; i < count; i += LANES) {
        const Floats x = load(inputs + i, count - i), density = 0.39894228f * exponential(-0.5f * x * x);
        const Floats t = 1 / (1 + 0.2316419f * larger(x, -x));
        const Floats tail =
            density * t *
            (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
        const Floats share = x < 0 ? tail : 1 - tail;
        store(results + i, upstream ? load(upstream + i, count - i) * (share + x * density) : x * share, count - i);
    }
}

// Computes GELU or, given the upstream gradient, the inputs' gradient. All three arrays are flat and of one dtype.
extern "C" void gelu(const Array& inputs, const Array* upstream, const Array& results) {
    if (inputs.is_bf16)
        gelu(inputs.at<Bf16>(), upstream ? upstream->at<Bf16>() : nullptr, results.at<Bf16>(), inputs.size[0]);
    else gelu(inputs.at(), upstream ? upstream->at() : nullptr, results.at(), inputs.size[0]);
}
