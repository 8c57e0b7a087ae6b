// Four tiles side by side in AVX-512's registers. They read the same panels, and give the same bits.
#pragma once
#include <type_traits>

#include "formats.h"

constexpr int WIDE_PANELS = 4;

INLINE bool has_wide_tiles() { return __builtin_cpu_supports("avx512vnni"); }

// Draws a matrix into the cache over a number of steps. One that lies by rows is left: its short runs evict each other.
struct Lookahead {
    Matrix wanted;
    Size pace, row = 0;

    Lookahead(const Matrix wanted, Size steps)
        : wanted(wanted), pace(wanted.row_step == 1 ? least(TILE_COLUMNS, parts(wanted.rows * wanted.columns, steps)) : 0) {}

    void step() {
        __builtin_prefetch(wanted.data + row, 0, 2);
        if ((row += pace) >= wanted.rows) row = 0, wanted.data += wanted.column_step;
    }
};

// `multiply_blocks` for a result of exactly `WIDE_PANELS` panels.
template <class Format>
__attribute__((target("avx512f,avx512vnni"))) static void
multiply_wide(const Matrix result, const float* left, const float* right, Size lines, const Matrix next, const float* bias, bool add) {
    constexpr bool PAIRS = std::is_same_v<Format, Int16>;
    Lookahead lookahead(next, lines * parts(result.rows, TILE_ROWS));
    for (Size first = 0; first < result.rows; first += TILE_ROWS, left += TILE_ROWS * lines) {
        const auto target = [&](int row, int panel) { return result.at(first + row, panel * TILE_COLUMNS); };
        const auto columns = [&](int panel, Size line) { return right + (panel * lines + line) * TILE_COLUMNS; };
        UNROLLED for (int row = 0; row < TILE_ROWS; row++)
            UNROLLED for (int panel = 0; panel < WIDE_PANELS; panel++) __builtin_prefetch(target(row, panel), 1);
        __m512 sums[TILE_ROWS][WIDE_PANELS] = {}, factors[WIDE_PANELS];
        _Pragma("GCC unroll 2") for (Size line = 0; line < lines - PAIRS; line++) {
            lookahead.step();
            UNROLLED for (int panel = 0; panel < WIDE_PANELS; panel++) factors[panel] = _mm512_loadu_ps(columns(panel, line));
            UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
                const __m512 factor = _mm512_set1_ps(left[line * TILE_ROWS + row]);
                UNROLLED for (int panel = 0; panel < WIDE_PANELS; panel++)
                    if (PAIRS) asm("vpdpwssd %2, %1, %0" : "+v"(sums[row][panel]) : "v"(factor), "v"(factors[panel]));
                    else asm("vfmadd231ps %2, %1, %0" : "+v"(sums[row][panel]) : "v"(factor), "v"(factors[panel]));
            }
        }
        UNROLLED for (int row = 0; row < TILE_ROWS; row++)
            UNROLLED for (int panel = 0; panel < WIDE_PANELS; panel++) {
                if (first + row >= result.rows) break;
                __m512 values = sums[row][panel];
                if (PAIRS)
                    values = _mm512_cvtepi32_ps((__m512i)values) * left[(lines - 1) * TILE_ROWS + row] *
                             _mm512_loadu_ps(columns(panel, lines - 1));
                if (bias) values += _mm512_loadu_ps(bias + panel * TILE_COLUMNS);
                _mm512_storeu_ps(target(row, panel), add ? values + _mm512_loadu_ps(target(row, panel)) : values);
            }
    }
}
