// Copies a strip of an operand, [depth, width], into the order in which tiles read it. Its scales come first.
#pragma once
#include "arrays.h"
#include "tiles.h"

struct Matrix {
    float* data;
    Size rows, columns, row_step, column_step;

    static Matrix of(const Array& array) {
        return {array.at(), array.size[0], array.size[1], array.step[0], array.step[1]};
    }
    bool by_rows() const { return column_step == 1; }
    float* at(Size row, Size column) const { return data + row * row_step + column * column_step; }
    Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }
    Matrix block(Size row, Size height, Size column, Size width) const {
        return {at(row, column), least(height, rows - row), least(width, columns - column), row_step, column_step};
    }
};

// A panel is what one tile reads. On the left a vector runs along the depth, and on the right across it.
template <bool ON_LEFT> struct Strip {
    static constexpr bool LEFT = ON_LEFT;
    static constexpr Size WIDTH = LEFT ? 96 : 64, PANEL = LEFT ? TILE_ROWS : TILE_COLUMNS;

    float* scales;
    Size lines;

    static Size floats(Size lines) { return WIDTH * (1 + round_up(lines, LANES)); }
    float* panel(Size first) const { return scales + WIDTH + first * round_up(lines, LANES); }
    float* vector(Size column, Size line) const {
        return panel(column - column % PANEL) + line * PANEL + column % PANEL * (LEFT ? LANES : 1);
    }
};

using LeftStrip = Strip<true>;
using RightStrip = Strip<false>;

constexpr Size FETCH_EVERY = 8;  // steps of a tile. Memory brings no more than a cache line in each.

// A strip on its way from memory. A matmul prefetches the next one a little at a time, so that it never waits for it.
// A row-major strip is copied to `stage` as it arrives: its short runs would evict each other from the cache.
template <class Format, class Side> class Incoming {
    Matrix from, runs;
    float* stage;
    Size pace, run = 0, inside = 0, arrived = 0, staged = 0;

   public:
    static Size stage_floats(Size depth) { return (Side::WIDTH + LANES) * round_up(depth, LANES); }

    // `steps` calls of `fetch` bring all of it.
    Incoming(const Matrix from, float* stage, Size steps = 1)
        : from(from), runs(from.by_rows() ? from : from.transposed()), stage(stage),
          pace(least(FETCH_EVERY, parts(runs.rows * parts(runs.columns, CACHE_LINE), steps))) {}

    INLINED void fetch() {
        for (Size left = pace; left > 0 && run < runs.rows; left--) {
            __builtin_prefetch(runs.data + run * runs.row_step + inside, 0, 2);
            if ((inside += CACHE_LINE) >= runs.columns) inside = 0, run++;
        }
    }

    // Stages what had been fetched by the call before.
    INLINED void settle() {
        if (from.by_rows()) stage_until(arrived);
        arrived = run;
    }

    Side pack(float* to) {
        const Side strip{to, Format::lines(from.rows)};
        float* squares = stage + Side::WIDTH * round_up(from.rows, LANES);
        if (from.by_rows()) stage_until(from.rows);
        for (Size first = 0; first < round_up(from.columns, Side::PANEL); first += LANES) {
            if (from.by_rows()) convert_across(strip, first, squares);
            else convert_along(strip, first, squares);
            if (from.by_rows() == Side::LEFT) turn(strip, first, squares);
        }
        return strip;
    }

   private:
    void stage_until(Size end) {
        const Size depth = from.rows, width = from.columns, step = from.row_step, padded = round_up(width, Side::PANEL);
        const bool fetched = end <= run;
        const float* row = from.at(staged, 0);
        for (float *to = stage + staged * LANES, *last = stage + end * LANES; to < last; to += LANES, row += step)
            for (Size first = 0; first < padded; first += LANES) {
                if (!fetched) __builtin_prefetch(row + 8 * step + first, 0, 2);
                store(to + first * depth, load(row + first, width - first));
            }
        staged = end;
    }

    void convert_across(const Side strip, Size first, float* squares) const {
        float* to = Side::LEFT ? squares : strip.vector(first, 0);
        const auto put = [=](Size line, Floats words) { store(to + line * (Side::LEFT ? LANES : Side::PANEL), words); };
        store(strip.scales + first, Format::across(stage + first * from.rows, from.rows, put));
    }

    void convert_along(const Side strip, Size first, float* squares) const {
        for (Size column = first; column < first + LANES; column++) {
            float* to = Side::LEFT ? strip.vector(column, 0) : squares + (column - first) * LANES;
            const auto put = [=](Size line, Floats words) {
                store(to + line * (Side::LEFT ? Side::PANEL : LANES), words);
            };
            if (run < column + 3)
                for (Size i = 0; i < from.rows; i += CACHE_LINE) __builtin_prefetch(from.at(i, column + 2), 0, 2);
            strip.scales[column] = column < from.columns ? Format::along(from.at(0, column), from.rows, put) : 0;
            if (column >= from.columns)
                for (Size line = 0; line < strip.lines; line += LANES) put(line, Floats{});
        }
    }

    static void turn(const Side strip, Size first, const float* squares) {
        float* targets[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            targets[i] = Side::LEFT ? strip.vector(first + i, 0) : strip.vector(first, i);
        for (Size line = 0; line < strip.lines; line += LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(squares + (line + i) * LANES);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) store(targets[i] + line * Side::PANEL, square[i]);
        }
    }
};
