// The innermost step of a matmul, on a tile of the result that stays in registers.
#pragma once
#include "vectors.h"

#define EACH_IN_TILE(row, part, vectors) \
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) UNROLLED for (int part = 0; part < vectors; part++)

constexpr int TILE_ROWS = 6, TILE_COLUMNS = TILE_VECTORS * LANES;
template <int VECTORS = TILE_VECTORS> using Tile = Floats[TILE_ROWS][VECTORS];

// tile[row][part] += left[row * row_step] * (the vector at right[part * part_step]).
// With `PAIRS`, each factor is two 16-bit integers and each sum one of 32.
template <bool PAIRS = false, int VECTORS>
INLINE void accumulate(Tile<VECTORS>& tile, const float* left, Size row_step, const float* right, Size part_step) {
    Floats columns[VECTORS];
    UNROLLED for (int part = 0; part < VECTORS; part++) columns[part] = load(right + part * part_step);
    EACH_IN_TILE(row, part, VECTORS) {
        if (PAIRS) add_pair_products(tile[row][part], splat(left[row * row_step]), columns[part]);
        else add_product(tile[row][part], splat(left[row * row_step]), columns[part]);
    }
}
