// Matrix products in fp32. Each thread copies blocks of both operands into the order in which its tiles read them.
#include <omp.h>

#include "arrays.h"
#include "tiles.h"

// A block of the right operand stays in the second cache, while one of the left passes through the first.
constexpr Size BLOCK_ROWS = 171 * TILE_ROWS, BLOCK_COLUMNS = 4 * TILE_COLUMNS, BLOCK_DEPTH = 640;
constexpr Size FEW_ROWS = 128;  // with fewer, a product waits for the right operand to come from memory

struct Matrix {
    float* data;
    Size rows, columns, row_step, column_step;

    static Matrix of(const Array& array) { return {array.at(), array.size[0], array.size[1], array.step[0], array.step[1]}; }
    float* at(Size row, Size column) const { return data + row * row_step + column * column_step; }
    Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }
    Matrix block(Size row, Size height, Size column, Size width) const {
        return {at(row, column), least(height, rows - row), least(width, columns - column), row_step, column_step};
    }
};

template <Size WIDTH> INLINE void store_in_panel(float* to, Floats values) {
    if (WIDTH >= LANES) return store(to, values);
    _mm_storeu_ps(to, _mm256_castps256_ps128(values));
    _mm_storel_pi((__m64*)(to + 4), _mm256_extractf128_ps(values, 1));
}

// Both copy [depth, width] into panels of [depth, WIDTH], padded with zeros.
template <Size WIDTH> static void pack_rows(const Matrix from, float* to) {
    for (Size i = 0; i < from.rows; i++) {
        const float* row = from.at(i, 0);
        for (Size column = 0; column < from.columns; column += 16) __builtin_prefetch(row + 8 * from.row_step + column);
        for (Size panel = 0; panel < from.columns; panel += WIDTH)
            UNROLLED for (Size inside = 0; inside < WIDTH; inside += LANES)
                store_in_panel<WIDTH>(to + panel * from.rows + i * WIDTH + inside,
                                      load(row + panel + inside, from.columns - panel - inside));
    }
}

template <Size WIDTH> static void pack_columns(const Matrix from, float* to) {
    constexpr Size AT_ONCE = WIDTH < LANES ? WIDTH : LANES;
    for (Size column = 0; column < round_up(from.columns, WIDTH); column += AT_ONCE)
        for (Size i = 0; i < from.rows; i += LANES) {
            Floats square[LANES] = {};
            UNROLLED for (int line = 0; line < AT_ONCE; line++) {
                const float* source = from.at(0, column + line) + i;
                square[line] = load(source, column + line < from.columns ? from.rows - i : 0);
                __builtin_prefetch(source + AT_ONCE * from.column_step);
            }
            transpose(square);
            float* target = to + (column / WIDTH * from.rows + i) * WIDTH + column % WIDTH;
            UNROLLED for (int line = 0; line < LANES; line++)
                if (i + line < from.rows) store_in_panel<WIDTH>(target + line * WIDTH, square[line]);
        }
}

template <Size WIDTH> static void pack(const Matrix from, float* to) {
    if (from.column_step != 1) return pack_columns<WIDTH>(from, to);
    for (Size column = 0; column < from.columns; column += 16 * WIDTH)
        pack_rows<WIDTH>(from.block(0, from.rows, column, 16 * WIDTH), to + column * from.rows);
}

// One packed block by another. `next` is the block of the right operand that will probably follow.
static void multiply_blocks(const Matrix result, const float* left, const float* right, const Matrix next,
                            const float* bias, bool add) {
    const Size depth = next.rows, wanted = result.rows < FEW_ROWS && next.row_step == 1 ? next.columns : 0;
    const Size columns_per_tile = next.column_step == depth ? least(4, parts(16 * TILE_ROWS, result.rows)) : 1;
    for (Size row = 0, fetched = 0; row < result.rows; row += TILE_ROWS)
        for (Size column = 0; column < result.columns; column += TILE_COLUMNS, fetched += columns_per_tile) {
            float* target = result.data + row * result.row_step + column;
            UNROLLED for (int line = 0; line < TILE_ROWS; line++) __builtin_prefetch(target + line * result.row_step, 1);
            const float* next_rows = left + (row + TILE_ROWS + column / LANES) * depth;
            Tile tile = {};
            accumulate(tile, left + row * depth, 1, TILE_ROWS, right + column * depth, TILE_COLUMNS, depth,
                       fetched < wanted ? next.at(0, fetched) : next_rows, fetched < wanted ? columns_per_tile : 2);
            UNROLLED for (int line = 0; line < TILE_ROWS; line++)
                UNROLLED for (int half = 0; half < 2; half++) {
                    const Size count = row + line < result.rows ? result.columns - column - half * LANES : 0;
                    float* to = target + line * result.row_step + half * LANES;
                    Floats values = tile[line][half];
                    if (bias) values += load(bias + column + half * LANES, count);
                    store(to, add ? values + load(to, count) : values, count);
                }
        }
}

// result = left @ right + bias, or += if `add`. The rows of `result`, and either axis of the others, are contiguous.
extern "C" void product(const Array& results, const Array& lefts, const Array& rights, const Array* bias, Size add) {
    const Matrix result = Matrix::of(results), left = Matrix::of(lefts), right = Matrix::of(rights);
    // The threads share out the longer side, so that it is the smaller operand that each must pack whole.
    const Size blocks = round_up(parts(result.rows, BLOCK_ROWS), result.rows > result.columns ? omp_get_max_threads() : 1);
    const Size height = round_up(parts(result.rows, blocks), TILE_ROWS);
    const Size depth = round_up(parts(left.columns, parts(left.columns, BLOCK_DEPTH)), LANES);
#pragma omp parallel if (right.rows * right.columns * parts(result.rows, TILE_ROWS) > WORTH_THREADS)
    {
        float* const packed_right = scratch((BLOCK_COLUMNS + height) * depth);
        float* const packed_left = packed_right + BLOCK_COLUMNS * depth;
        for (Size start = 0; start < left.columns; start += depth) {
            Size packed_row = -1;
#pragma omp for collapse(2) schedule(guided)
            for (Size row = 0; row < result.rows; row += height)
                for (Size column = 0; column < result.columns; column += BLOCK_COLUMNS) {
                    if (row != packed_row) pack<TILE_ROWS>(left.block(row, height, start, depth).transposed(), packed_left);
                    packed_row = row;
                    pack<TILE_COLUMNS>(right.block(start, depth, column, BLOCK_COLUMNS), packed_right);
                    multiply_blocks(result.block(row, height, column, BLOCK_COLUMNS), packed_left, packed_right,
                                    right.block(start, depth, column + BLOCK_COLUMNS, BLOCK_COLUMNS),
                                    bias && !start ? bias->at(column) : nullptr, add || start);
                }
        }
    }
}
