// Vectors of floats, as wide as the build allows, with loads and stores that convert from and to bf16.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 24")

using Size = int64_t;
using Bf16 = uint16_t;

#ifdef __AVX512VNNI__
#include "avx512.h"
#else
#include "avx2.h"
#endif

constexpr Size CACHE_LINE = 16;  // floats

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size parts(Size size, Size part) { return (size + part - 1) / part; }
INLINE Size round_up(Size size, Size part) { return parts(size, part) * part; }
INLINE Floats magnitude(Floats values) { return (Floats)((Bits)values & 0x7fffffff); }

// These touch only the first `count` numbers. A load leaves the other lanes at zero.
INLINE Floats load(const float* from, Size count = LANES) {
    if (count < LANES) return load_first(from, count);
    Floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(float* to, Floats values, Size count = LANES) {
    if (count < LANES) return store_first(to, values, count);
    memcpy(to, &values, sizeof values);
}

INLINE Floats load(const Bf16* from, Size count = LANES) {
    if (count >= LANES) return (Floats)(load_halves(from) << 16);
    Bf16 padded[LANES] = {};
    if (count > 0) memcpy(padded, from, count * sizeof(Bf16));
    return (Floats)(load_halves(padded) << 16);
}

INLINE void store(Bf16* to, Floats values, Size count = LANES) {
    const Bits bits = (Bits)values, nearest_even = bits + 0x7fff + (bits >> 16 & 1), not_a_number = bits | 0x400000;
    const Bits halves = (values == values ? nearest_even : not_a_number) >> 16;
    if (count >= LANES) return store_halves(to, halves);
    for (Size lane = 0; lane < count; lane++) to[lane] = halves[lane];
}

// e^x for x <= 0, to 3e-7. Under e^-50 it is zero, since denormal numbers would slow later matmuls a hundredfold.
INLINE Floats exponential(Floats x) {
    const float shifter = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    const Floats shifted = x * 1.44269504f + shifter, power = shifted - shifter;
    const Floats rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = splat(1 / 720.f);
    const float terms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    UNROLLED for (float term : terms) series = series * rest + term;
    return x < -50 ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}
