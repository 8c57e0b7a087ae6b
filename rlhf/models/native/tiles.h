// The innermost loop of a matrix product: a tile of the result that stays in registers.
#pragma once
#include "vectors.h"

constexpr int TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES;
using Tile = Floats[TILE_ROWS][2];

// tile[row][column] += left[row * row_step + i * left_step] * right[i * right_step + column], for each i under `depth`.
// Meanwhile it can fetch `ahead[i * ahead_step]` into the cache.
INLINE void accumulate(Tile& tile, const float* left, Size row_step, Size left_step, const float* right,
                       Size right_step, Size depth, const float* ahead = nullptr, Size ahead_step = 0) {
    const auto step = [&](Size i) __attribute__((always_inline)) {
        const Floats low = load(right + i * right_step), high = load(right + i * right_step + LANES);
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            const Floats factor = splat(left[row * row_step + i * left_step]);
            // In assembly, or the compiler reorders these and runs out of registers.
            asm volatile("vfmadd231ps %2, %1, %0" : "+x"(tile[row][0]) : "x"(factor), "x"(low));
            asm volatile("vfmadd231ps %2, %1, %0" : "+x"(tile[row][1]) : "x"(factor), "x"(high));
        }
    };
    for (; depth >= 4; depth -= 4, left += 4 * left_step, right += 4 * right_step, ahead += 4 * ahead_step) {
        if (!__builtin_constant_p(ahead_step) || ahead_step) __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int i = 0; i < 4; i++) step(i);
    }
    for (Size i = 0; i < depth; i++) step(i);
}
