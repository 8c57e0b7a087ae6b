// The two forms that the operands of a product can take. A panel is `lines(depth)` lines of four bytes a column.
#pragma once
#include "panels.h"
#include "tiles.h"

struct Fp32 {
    static Size lines(Size depth) { return depth; }

    template <Size WIDTH> static void pack(const Matrix from, float* to, float*) { pack_floats<WIDTH>(from, to); }

    INLINE void multiply(Tile& tile, const float* left, const float* right, Size lines, const float* ahead, Size ahead_step) {
        accumulate(tile, left, 1, TILE_ROWS, right, TILE_COLUMNS, lines, ahead, ahead_step);
    }
};

// Each column is scaled and rounded to integers, which lie two deep in a line. The last line holds the scales.
struct Int16 {
    // No sum can pass the product of two lengths, so with lengths under 2^15.5 none overflows 32 bits.
    static constexpr float LONGEST = 46000, LARGEST = 32000;
    static constexpr Size STAGED_COLUMNS = 96;  // whole panels of either width

    static Size lines(Size depth) { return parts(depth, 2) + 1; }

    template <Size WIDTH> static void pack(const Matrix from, float* to, float* stage) {
        for (Size start = 0; start < from.columns; start += STAGED_COLUMNS) {
            const Matrix part = from.block(0, from.rows, start, STAGED_COLUMNS);
            pack_floats<WIDTH>(part, stage);
            for (Size panel = 0; panel < part.columns; panel += WIDTH)
                round<WIDTH>(stage + panel * from.rows, from.rows, to + (start + panel) * lines(from.rows));
        }
    }

    INLINE void multiply(Tile& tile, const float* left, const float* right, Size lines, const float* ahead, Size ahead_step) {
        accumulate<true>(tile, left, 1, TILE_ROWS, right, TILE_COLUMNS, lines - 1, ahead, ahead_step);
        const float *left_scales = left + (lines - 1) * TILE_ROWS, *right_scales = right + (lines - 1) * TILE_COLUMNS;
        UNROLLED for (int i = 0; i < 2 * TILE_ROWS; i++) {
            Floats& sums = tile[i / 2][i % 2];
            sums = _mm256_cvtepi32_ps((__m256i)sums) * left_scales[i / 2] * load(right_scales + i % 2 * LANES);
        }
    }

    // Reads up to two numbers past a narrow panel, into lanes that are not stored.
    template <Size WIDTH> static void round(const float* panel, Size depth, float* to) {
        constexpr int HALVES = (WIDTH + LANES - 1) / LANES;
        const auto at = [&](Size i, int half) { return i < depth ? load(panel + i * WIDTH + half * LANES) : Floats{}; };
        Floats peaks[4][HALVES] = {}, squares[4][HALVES] = {}, factors[HALVES];  // in fours, so that no step waits
        const auto each = [&](auto use) __attribute__((always_inline)) {
            for (Size i = 0; i < depth; i += 4)
                UNROLLED for (int j = 0; j < 4 * HALVES; j++) use(j / HALVES, j % HALVES, at(i + j / HALVES, j % HALVES));
        };
        each([&](int j, int half, Floats x) { peaks[j][half] = larger(peaks[j][half], magnitude(x)); });
        UNROLLED for (int half = 0; half < HALVES; half++) {
            const Floats peak = larger(larger(peaks[0][half], peaks[1][half]), larger(peaks[2][half], peaks[3][half]));
            factors[half] = LARGEST / larger(peak, splat(1e-30f));
        }
        each([&](int j, int half, Floats x) { squares[j][half] += (x * factors[half]) * (x * factors[half]); });
        UNROLLED for (int half = 0; half < HALVES; half++) {
            const Floats length = _mm256_sqrt_ps(squares[0][half] + squares[1][half] + squares[2][half] + squares[3][half]);
            factors[half] *= LONGEST / larger(splat(LONGEST), length);  // in this order a NaN gets through to the result
            store_in_panel<WIDTH>(to + parts(depth, 2) * WIDTH + half * LANES, 1 / factors[half]);
        }
        for (Size i = 0; i < depth; i += 2)
            UNROLLED for (int half = 0; half < HALVES; half++) {
                const __m256i first = _mm256_cvtps_epi32(at(i, half) * factors[half]);
                const __m256i second = _mm256_slli_epi32(_mm256_cvtps_epi32(at(i + 1, half) * factors[half]), 16);
                store_in_panel<WIDTH>(to + i / 2 * WIDTH + half * LANES, (Floats)_mm256_blend_epi16(first, second, 0xaa));
            }
    }
};
