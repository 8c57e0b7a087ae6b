// Four tiles side by side in AVX-512's registers. They read the same panels, and give the same bits.
#pragma once
#include <type_traits>

#include "formats.h"

#define WIDE __attribute__((target("avx512f,avx512vnni")))

constexpr int WIDE_PANELS = 4;

INLINE bool has_wide_tiles() { return __builtin_cpu_supports("avx512vnni"); }

// Sets or adds to a `result` of up to `TILE_ROWS` rows and exactly `WIDE_PANELS` panels. Meanwhile it fetches `ahead`.
template <class Format>
WIDE static void multiply_wide_tile(const Matrix result, const float* left, const float* right, Size lines,
                                    const float* bias, bool add, const float* ahead, Size ahead_step) {
    constexpr bool PAIRS = std::is_same_v<Format, Int16>;
    const Size panel_step = lines * TILE_COLUMNS;
    __m512 sums[TILE_ROWS][WIDE_PANELS] = {};
    UNROLLED for (int i = 0; i < TILE_ROWS * WIDE_PANELS; i++)
        __builtin_prefetch(result.data + i / WIDE_PANELS * result.row_step + i % WIDE_PANELS * TILE_COLUMNS, 1);
    for (Size i = PAIRS; i < lines; i++, left += TILE_ROWS, right += TILE_COLUMNS, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        __m512 columns[WIDE_PANELS];
        UNROLLED for (int panel = 0; panel < WIDE_PANELS; panel++) columns[panel] = _mm512_loadu_ps(right + panel * panel_step);
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            const __m512 factor = _mm512_set1_ps(left[row]);
            UNROLLED for (int panel = 0; panel < WIDE_PANELS; panel++)
                if (PAIRS) asm("vpdpwssd %2, %1, %0" : "+v"(sums[row][panel]) : "v"(factor), "v"(columns[panel]));
                else asm("vfmadd231ps %2, %1, %0" : "+v"(sums[row][panel]) : "v"(factor), "v"(columns[panel]));
        }
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; row++)
        UNROLLED for (int panel = 0; panel < WIDE_PANELS; panel++) {
            if (row >= result.rows) return;
            float* to = result.data + row * result.row_step + panel * TILE_COLUMNS;
            __m512 values = sums[row][panel];
            if (PAIRS) values = _mm512_cvtepi32_ps((__m512i)values) * left[row] * _mm512_loadu_ps(right + panel * panel_step);
            if (bias) values += _mm512_loadu_ps(bias + panel * TILE_COLUMNS);
            _mm512_storeu_ps(to, add ? values + _mm512_loadu_ps(to) : values);
        }
}
