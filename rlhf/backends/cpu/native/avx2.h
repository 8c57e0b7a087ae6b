// What `vectors.h` needs, for vectors of eight floats.
#pragma once

constexpr int LANES = 8, TILE_VECTORS = 2;
using Floats = __m256;
using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats square_root(Floats values) { return _mm256_sqrt_ps(values); }
INLINE Bits rounded(Floats values) { return (Bits)_mm256_cvtps_epi32(values); }
INLINE Floats from_integers(Floats integers) { return _mm256_cvtepi32_ps((__m256i)integers); }

// Both vectors as 16-bit integers, in order.
INLINE Floats narrowed(Bits first, Bits second) {
    return (Floats)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), 0b11011000);
}

INLINE Floats load_first(const float* from, Size count) {
    return _mm256_maskload_ps(from,
                              _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
}

INLINE void store_first(float* to, Floats values, Size count) {
    for (Size lane = 0; lane < count; lane++) to[lane] = values[lane];  // AMD's masked store is slower
}

INLINE Bits load_halves(const uint16_t* from) {
    return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
}

INLINE void store_halves(uint16_t* to, Bits values) {
    const __m256i words = (__m256i)values;
    _mm_storeu_si128((__m128i*)to, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

// In assembly, or the compiler reorders a tile's steps and runs out of registers.
INLINE void add_product(Floats& sums, Floats a, Floats b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
}

INLINE void add_pair_products(Floats& sums, Floats a, Floats b) {
    Floats terms;
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(terms) : "x"(a), "x"(b));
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
