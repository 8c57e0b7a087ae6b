// AVX2 vectors of eight floats, with loads and stores that widen and round bf16.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

constexpr int LANES = 8;

using Size = int64_t;
using Bf16 = uint16_t;
using Floats = __m256;
using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size parts(Size size, Size part) { return (size + part - 1) / part; }
INLINE Size round_up(Size size, Size part) { return parts(size, part) * part; }
INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats magnitude(Floats values) { return (Floats)((Bits)values & 0x7fffffff); }
INLINE __m256i first_lanes(Size count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// These touch only the first `count` numbers. A load leaves the other lanes at zero.
INLINE Floats load(const float* from, Size count = LANES) {
    return count >= LANES ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(count));
}

INLINE void store(float* to, Floats values, Size count = LANES) {
    if (count >= LANES) return _mm256_storeu_ps(to, values);
    for (Size lane = 0; lane < count; lane++) to[lane] = values[lane];
}

INLINE Floats load(const Bf16* from, Size count = LANES) {
    __m128i halves{};
    if (count >= LANES) halves = _mm_loadu_si128((const __m128i*)from);
    else if (count > 0) memcpy(&halves, from, count * sizeof(Bf16));
    return (Floats)((Bits)_mm256_cvtepu16_epi32(halves) << 16);
}

INLINE void store(Bf16* to, Floats values, Size count = LANES) {
    const Bits bits = (Bits)values, nearest_even = bits + 0x7fff + (bits >> 16 & 1), not_a_number = bits | 0x400000;
    const __m256i words = (__m256i)((values == values ? nearest_even : not_a_number) >> 16);
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    if (count >= LANES) _mm_storeu_si128((__m128i*)to, halves);
    else if (count > 0) memcpy(to, &halves, count * sizeof(Bf16));
}

// e^x for x <= 0, to 3e-7. Under e^-50 it is zero, since denormal numbers would slow later products a hundredfold.
INLINE Floats exponential(Floats x) {
    const float shifter = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    const Floats shifted = x * 1.44269504f + shifter, power = shifted - shifter;
    const Floats rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = splat(1 / 720.f);
    const float terms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    UNROLLED for (float term : terms) series = series * rest + term;
    return x < -50 ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}

INLINE float largest(Floats values) {
    values = larger(values, _mm256_permute2f128_ps(values, values, 1));
    values = larger(values, _mm256_permute_ps(values, 0b01001110));
    return values[0] > values[1] ? values[0] : values[1];
}

INLINE float sum(Floats values) {
    values += _mm256_permute2f128_ps(values, values, 1);
    values += _mm256_permute_ps(values, 0b01001110);
    return values[0] + values[1];
}

INLINE void transpose(Floats (&square)[LANES]) {
    Floats pairs[LANES], fours[LANES];
    UNROLLED for (int row = 0; row < LANES; row += 2) {
        pairs[row] = _mm256_unpacklo_ps(square[row], square[row + 1]);
        pairs[row + 1] = _mm256_unpackhi_ps(square[row], square[row + 1]);
    }
    UNROLLED for (int row = 0; row < LANES; row += 2) {
        const int first = row / 4 * 4 + row / 2 % 2;
        fours[row] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        fours[row + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    UNROLLED for (int row = 0; row < LANES / 2; row++) {
        square[row] = _mm256_permute2f128_ps(fours[row], fours[row + 4], 0x20);
        square[row + 4] = _mm256_permute2f128_ps(fours[row], fours[row + 4], 0x31);
    }
}
