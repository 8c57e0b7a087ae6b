// Matrix products. Each thread packs blocks of both operands, unless the right one was packed ahead.
#include <omp.h>

#include <type_traits>

#include "formats.h"
#include "wide_tiles.h"

// A block of the right operand stays in the second cache, while one of the left passes through the first.
constexpr Size BLOCK_ROWS = 171 * TILE_ROWS, BLOCK_COLUMNS = WIDE_COLUMNS, BLOCK_DEPTH = 640;
constexpr Size FEW_ROWS = 128;  // with fewer, a product waits for the right operand to come from memory
constexpr Size STAGE = (Int16::STAGED_COLUMNS + 1) * BLOCK_DEPTH;

INLINE Size block_depth(Size depth) { return round_up(parts(depth, parts(depth, BLOCK_DEPTH)), LANES); }

// Where the block from [start, column] lies in a right operand that was packed ahead.
template <class Format> static Size place_of(const Matrix right, Size start, Size column) {
    const Size depth = block_depth(right.rows);
    return start / depth * Format::lines(depth) * round_up(right.columns, BLOCK_COLUMNS) +
           column * Format::lines(least(depth, right.rows - start));
}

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

// `multiply_blocks` for a result of the full width.
template <class Format>
WIDE static void multiply_wide(const Matrix result, const float* left, const float* right, Size lines, const Matrix next,
                               const float* bias, bool add) {
    constexpr bool SCALED = std::is_same_v<Format, Int16>;
    const Size panel_step = lines * TILE_COLUMNS, depth = lines - SCALED;
    Lookahead lookahead(next, depth * parts(result.rows, TILE_ROWS));
    for (Size first = 0; first < result.rows; first += TILE_ROWS, left += TILE_ROWS * lines) {
        EACH_WIDE(row, panel) __builtin_prefetch(result.at(first + row, panel * TILE_COLUMNS), 1);
        WideTile tile = {};
        accumulate_wide<SCALED>(tile, left, 1, TILE_ROWS, right, panel_step, TILE_COLUMNS, depth, [&] { lookahead.step(); });
        EACH_WIDE(row, panel) if (first + row < result.rows) {
            float* target = result.at(first + row, panel * TILE_COLUMNS);
            __m512 values = tile[row][panel];
            if (SCALED)
                values = _mm512_cvtepi32_ps((__m512i)values) * left[depth * TILE_ROWS + row] *
                         _mm512_loadu_ps(right + panel * panel_step + depth * TILE_COLUMNS);
            asm("" : "+v"(values));  // or the compiler fuses the scale with the next sum, for some rows and not others
            if (bias) values += _mm512_loadu_ps(bias + panel * TILE_COLUMNS);
            _mm512_storeu_ps(target, add ? values + _mm512_loadu_ps(target) : values);
        }
    }
}

// One packed block by another. `next` is the block of the right operand that will probably follow.
template <class Format>
static void multiply_blocks(const Matrix result, const float* left, const float* right, Size lines, const Matrix next,
                            const float* bias, bool add) {
    if (result.columns == BLOCK_COLUMNS && has_wide_tiles()) return multiply_wide<Format>(result, left, right, lines, next, bias, add);
    const Size wanted = result.rows < FEW_ROWS && next.row_step == 1 ? next.columns : 0;
    const Size columns_per_tile = next.column_step == next.rows ? least(4, parts(16 * TILE_ROWS, result.rows)) : 1;
    for (Size row = 0, fetched = 0; row < result.rows; row += TILE_ROWS)
        for (Size column = 0; column < result.columns; column += TILE_COLUMNS, fetched += columns_per_tile) {
            float* target = result.data + row * result.row_step + column;
            UNROLLED for (int line = 0; line < TILE_ROWS; line++) __builtin_prefetch(target + line * result.row_step, 1);
            const float* next_rows = left + (row + TILE_ROWS + column / LANES) * lines;
            Tile tile = {};
            Format::multiply(tile, left + row * lines, right + column * lines, lines,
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

template <class Format>
static void multiply(const Matrix result, const Matrix left, const Matrix right, float* prepacked, const Array* bias, bool add) {
    // The threads share out the longer side, so that it is the smaller operand that each must pack whole.
    const Size blocks = round_up(parts(result.rows, BLOCK_ROWS), result.rows > result.columns ? omp_get_max_threads() : 1);
    const Size height = round_up(parts(result.rows, blocks), TILE_ROWS), depth = block_depth(left.columns);
#pragma omp parallel if (right.rows * right.columns * parts(result.rows, TILE_ROWS) > WORTH_THREADS)
    {
        float* const packed_right = scratch((BLOCK_COLUMNS + height) * depth + STAGE);
        float *const packed_left = packed_right + BLOCK_COLUMNS * depth, *const stage = packed_left + height * depth;
        for (Size start = 0; start < left.columns; start += depth) {
            const Size lines = Format::lines(least(depth, left.columns - start));
            Size packed_row = -1;
#pragma omp for collapse(2) schedule(guided)
            for (Size row = 0; row < result.rows; row += height)
                for (Size column = 0; column < result.columns; column += BLOCK_COLUMNS) {
                    if (row != packed_row)
                        Format::template pack<TILE_ROWS>(left.block(row, height, start, depth).transposed(), packed_left, stage);
                    packed_row = row;
                    float* block = prepacked ? prepacked + place_of<Format>(right, start, column) : packed_right;
                    if (!prepacked) Format::template pack<TILE_COLUMNS>(right.block(start, depth, column, BLOCK_COLUMNS), block, stage);
                    const Matrix next = prepacked ? Matrix{block + BLOCK_COLUMNS * lines, lines, BLOCK_COLUMNS, 1, lines}
                                                  : right.block(start, depth, column + BLOCK_COLUMNS, BLOCK_COLUMNS);
                    multiply_blocks<Format>(result.block(row, height, column, BLOCK_COLUMNS), packed_left, block, lines, next,
                                            bias && !start ? bias->at(column) : nullptr, add || start);
                }
        }
    }
}

template <class Format> static Size pack_ahead(const Matrix right, float* to) {
    const Size depth = block_depth(right.rows), last = (right.rows - 1) / depth * depth;
    if (to)
#pragma omp parallel for collapse(2) schedule(guided) if (right.rows * right.columns > WORTH_THREADS)
        for (Size start = 0; start < right.rows; start += depth)
            for (Size column = 0; column < right.columns; column += BLOCK_COLUMNS)
                Format::template pack<TILE_COLUMNS>(right.block(start, depth, column, BLOCK_COLUMNS),
                                                    to + place_of<Format>(right, start, column), scratch(STAGE));
    return place_of<Format>(right, last, round_up(right.columns, BLOCK_COLUMNS));
}

// Returns how many floats `packed` needs, and fills it if it is given.
extern "C" Size prepack(const Array& right, const Array* packed, Size int16) {
    return (int16 ? pack_ahead<Int16> : pack_ahead<Fp32>)(Matrix::of(right), packed ? packed->at() : nullptr);
}

// result = left @ right + bias, or += if `add`. The rows of `result`, and either axis of the others, are contiguous.
extern "C" void product(const Array& result, const Array& left, const Array& right, const Array* prepacked,
                        const Array* bias, Size add, Size int16) {
    (int16 ? multiply<Int16> : multiply<Fp32>)(Matrix::of(result), Matrix::of(left), Matrix::of(right),
                                               prepacked ? prepacked->at() : nullptr, bias, add);
}

extern "C" Size is_zen3_or_later() { return __builtin_cpu_is("amd") && __builtin_cpu_supports("vpclmulqdq"); }
