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
        const Size height = lines(from.rows), step = round_up(height, LANES);
        for (Size first = 0; first < from.columns; first += WIDTH, to += WIDTH * height)
            if (from.column_step == 1) {
                const Size staged = first % STAGED_COLUMNS;
                if (!staged) pack_floats<WIDTH>(from.block(0, from.rows, first, STAGED_COLUMNS), stage);
                round_panel<WIDTH>(stage + staged * from.rows, from.rows, to);
            } else {  // rounding first leaves half as much to transpose
                const Size count = least(WIDTH, from.columns - first);
                for (Size i = 0; i < count; i++)
                    round_column(from.at(0, first + i), from.rows, stage + i * step, from.at(0, first + i + 2));
                pack_columns<WIDTH>({stage, height, count, 1, step}, to);
            }
    }

    INLINE void multiply(Tile& tile, const float* left, const float* right, Size lines, const float* ahead, Size ahead_step) {
        accumulate<true>(tile, left, 1, TILE_ROWS, right, TILE_COLUMNS, lines - 1, ahead, ahead_step);
        const float *left_scales = left + (lines - 1) * TILE_ROWS, *right_scales = right + (lines - 1) * TILE_COLUMNS;
        UNROLLED for (int i = 0; i < 2 * TILE_ROWS; i++) {
            Floats& sums = tile[i / 2][i % 2];
            sums = _mm256_cvtepi32_ps((__m256i)sums) * left_scales[i / 2] * load(right_scales + i % 2 * LANES);
            asm("" : "+x"(sums));  // rounded here, as in `multiply_wide`
        }
    }

    INLINE Floats factor_for(Floats peak) { return LARGEST / larger(peak, splat(1e-30f)); }

    // `squares` are those of the numbers under `factor`. In this order a NaN gets through to the result.
    INLINE Floats shortened(Floats factor, Floats squares) { return factor * (LONGEST / larger(splat(LONGEST), _mm256_sqrt_ps(squares))); }

    // Meanwhile it fetches `ahead`, a later column.
    static void round_column(const float* column, Size depth, float* to, const float* ahead) {
        Floats peaks[4] = {}, squares[4] = {};  // in fours, so that no step waits
        const auto each = [&](auto use) __attribute__((always_inline)) {
            Size i = 0;
            for (; i + 4 * LANES <= depth; i += 4 * LANES)
                UNROLLED for (int j = 0; j < 4; j++) use(j, i + j * LANES, load(column + i + j * LANES));
            for (; i < depth; i += LANES) use(0, i, load(column + i, depth - i));
        };
        each([&](int j, Size, Floats x) { peaks[j] = larger(peaks[j], magnitude(x)); });
        Floats factor = factor_for(splat(largest(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])))));
        each([&](int j, Size i, Floats x) {
            if (j % 2 == 0) __builtin_prefetch(ahead + i);
            squares[j] += (x * factor) * (x * factor);
        });
        factor = shortened(factor, splat(sum(squares[0] + squares[1] + squares[2] + squares[3])));
        const auto rounded = [&](Size i) { return _mm256_cvtps_epi32(load(column + i, depth - i) * factor); };
        for (Size i = 0; i < depth; i += 2 * LANES)
            store(to + i / 2, (Floats)_mm256_permute4x64_epi64(_mm256_packs_epi32(rounded(i), rounded(i + LANES)), 0b11011000));
        to[parts(depth, 2)] = 1 / factor[0];
    }

    // Reads up to two numbers past a narrow panel, into lanes that are not stored.
    template <Size WIDTH> static void round_panel(const float* panel, Size depth, float* to) {
        constexpr int HALVES = (WIDTH + LANES - 1) / LANES;
        const auto at = [&](Size i, int half) { return i < depth ? load(panel + i * WIDTH + half * LANES) : Floats{}; };
        Floats peaks[4][HALVES] = {}, squares[4][HALVES] = {}, factors[HALVES];
        const auto each = [&](auto use) __attribute__((always_inline)) {
            for (Size i = 0; i < depth; i += 4)
                UNROLLED for (int j = 0; j < 4 * HALVES; j++) use(j / HALVES, j % HALVES, at(i + j / HALVES, j % HALVES));
        };
        each([&](int j, int half, Floats x) { peaks[j][half] = larger(peaks[j][half], magnitude(x)); });
        UNROLLED for (int half = 0; half < HALVES; half++)
            factors[half] = factor_for(larger(larger(peaks[0][half], peaks[1][half]), larger(peaks[2][half], peaks[3][half])));
        each([&](int j, int half, Floats x) { squares[j][half] += (x * factors[half]) * (x * factors[half]); });
        UNROLLED for (int half = 0; half < HALVES; half++) {
            factors[half] = shortened(factors[half], squares[0][half] + squares[1][half] + squares[2][half] + squares[3][half]);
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
