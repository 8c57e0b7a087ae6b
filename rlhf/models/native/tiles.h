// The innermost loop of a matrix product: a tile of the result that stays in registers.
#pragma once
#include "vectors.h"

constexpr int TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES;
using Tile = Floats[TILE_ROWS][2];

// tile[row][column] += left[row * row_step + i * left_step] * right[i * right_step + column], for each i under `depth`.
// With `PAIRS`, each factor is two 16-bit integers and each sum one of 32. Meanwhile it can fetch `ahead[i * ahead_step]`.
template <bool PAIRS = false>
INLINE void accumulate(Tile& tile, const float* left, Size row_step, Size left_step, const float* right,
                       Size right_step, Size depth, const float* ahead = nullptr, Size ahead_step = 0) {
    const auto step = [&](Size i) __attribute__((always_inline)) {
        const Floats low = load(right + i * right_step), high = load(right + i * right_step + LANES);
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            Floats factor = splat(left[row * row_step + i * left_step]), term;
            // In assembly, or the compiler reorders these and runs out of registers.
            if (PAIRS)
                asm volatile("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
                             : "+x"(tile[row][0]), "+x"(tile[row][1]), "+x"(factor), "=&x"(term) : "x"(low), "x"(high));
            else
                asm volatile("vfmadd231ps %3, %2, %0; vfmadd231ps %4, %2, %1"
                             : "+&x"(tile[row][0]), "+x"(tile[row][1]) : "x"(factor), "x"(low), "x"(high));
        }
    };
    for (; depth >= 4; depth -= 4, left += 4 * left_step, right += 4 * right_step, ahead += 4 * ahead_step) {
        if (!__builtin_constant_p(ahead_step) || ahead_step) __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int i = 0; i < 4; i++) step(i);
    }
    for (Size i = 0; i < depth; i++) step(i);
}
