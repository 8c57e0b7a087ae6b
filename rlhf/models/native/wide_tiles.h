// Four tiles side by side in AVX-512's registers. They read the same operands as `tiles.h`, and give the same bits.
#pragma once
#include "tiles.h"

#define WIDE __attribute__((target("avx512f,avx512vnni")))
#define EACH_WIDE(row, panel) \
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) UNROLLED for (int panel = 0; panel < WIDE_PANELS; panel++)

constexpr int WIDE_PANELS = 4, WIDE_COLUMNS = WIDE_PANELS * TILE_COLUMNS;
using WideTile = __m512[TILE_ROWS][WIDE_PANELS];

INLINE bool has_wide_tiles() { return __builtin_cpu_supports("avx512vnni"); }

// `accumulate` for panels of the right operand that lie `panel_step` apart. It calls `meanwhile` at each step.
template <bool PAIRS = false, class Meanwhile>
WIDE INLINE void accumulate_wide(WideTile& tile, const float* left, Size row_step, Size left_step, const float* right,
                                 Size panel_step, Size right_step, Size depth, Meanwhile meanwhile) {
    _Pragma("GCC unroll 2") for (Size i = 0; i < depth; i++, left += left_step, right += right_step) {
        meanwhile();
        __m512 columns[WIDE_PANELS];
        UNROLLED for (int panel = 0; panel < WIDE_PANELS; panel++) columns[panel] = _mm512_loadu_ps(right + panel * panel_step);
        EACH_WIDE(row, panel) {
            const __m512 factor = _mm512_set1_ps(left[row * row_step]);
            if (PAIRS) asm("vpdpwssd %2, %1, %0" : "+v"(tile[row][panel]) : "v"(factor), "v"(columns[panel]));
            else asm("vfmadd231ps %2, %1, %0" : "+v"(tile[row][panel]) : "v"(factor), "v"(columns[panel]));
        }
    }
}
