// Copies an operand of a product into narrow panels, in the order in which tiles read it.
#pragma once
#include "arrays.h"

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

template <Size WIDTH> static void pack_floats(const Matrix from, float* to) {
    if (from.column_step != 1) return pack_columns<WIDTH>(from, to);
    for (Size column = 0; column < from.columns; column += 16 * WIDTH)
        pack_rows<WIDTH>(from.block(0, from.rows, column, 16 * WIDTH), to + column * from.rows);
}
