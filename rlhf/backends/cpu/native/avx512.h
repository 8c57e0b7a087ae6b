// What `avx2.h` gives, for vectors of sixteen floats.
#pragma once

constexpr int LANES = 16, TILE_VECTORS = 4;
using Floats = __m512;
using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats square_root(Floats values) { return _mm512_sqrt_ps(values); }
INLINE Bits rounded(Floats values) { return (Bits)_mm512_cvtps_epi32(values); }
INLINE Floats from_integers(Floats integers) { return _mm512_cvtepi32_ps((__m512i)integers); }
INLINE float largest(Floats values) { return _mm512_reduce_max_ps(values); }
INLINE float sum(Floats values) { return _mm512_reduce_add_ps(values); }

INLINE Floats narrowed(Bits first, Bits second) {
    const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    return (Floats)_mm512_permutexvar_epi64(order, _mm512_packs_epi32((__m512i)first, (__m512i)second));
}

INLINE __mmask16 first_lanes(Size count) { return count > 0 ? (1u << count) - 1 : 0; }
INLINE Floats load_first(const float* from, Size count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
INLINE void store_first(float* to, Floats values, Size count) { _mm512_mask_storeu_ps(to, first_lanes(count), values); }
INLINE Bits load_halves(const uint16_t* from) {
    return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from));
}
INLINE void store_halves(uint16_t* to, Bits values) {
    _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16((__m512i)values));
}

INLINE void add_product(Floats& sums, Floats a, Floats b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}
INLINE void add_pair_products(Floats& sums, Floats a, Floats b) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

INLINE void transpose(Floats (&square)[LANES]) {
    Floats other[LANES];
    UNROLLED for (int row = 0; row < LANES; row += 2) {
        other[row] = _mm512_unpacklo_ps(square[row], square[row + 1]);
        other[row + 1] = _mm512_unpackhi_ps(square[row], square[row + 1]);
    }
    UNROLLED for (int row = 0; row < LANES; row += 2) {
        const int first = row / 4 * 4 + row / 2 % 2;
        square[row] = _mm512_shuffle_ps(other[first], other[first + 2], 0x44);
        square[row + 1] = _mm512_shuffle_ps(other[first], other[first + 2], 0xee);
    }
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
        const int row = i / 4 * 8 + i % 4;
        other[row] = _mm512_shuffle_f32x4(square[row], square[row + 4], 0x88);
        other[row + 4] = _mm512_shuffle_f32x4(square[row], square[row + 4], 0xdd);
    }
    UNROLLED for (int row = 0; row < LANES / 2; row++) {
        square[row] = _mm512_shuffle_f32x4(other[row], other[row + 8], 0x88);
        square[row + 8] = _mm512_shuffle_f32x4(other[row], other[row + 8], 0xdd);
    }
}
