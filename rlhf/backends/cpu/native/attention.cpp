// Causal attention over packed sequences, a head and a few queries at a time. Tensors are [tokens, heads, head size].
#include "arrays.h"
#include "softmax.h"
#include "tiles.h"

constexpr Size QUERIES = 4 * TILE_ROWS;

// Padded to full tiles. Element [i, j] is at data[i * step + j * across].
// A right operand has this layout within each panel of `LANES`.
struct Operand {
    const float* data;
    Size step, across;
};

// Columns from `column` on, by the widest tiles that they fill.
template <int VECTORS = TILE_VECTORS>
static void multiply_padded(float* result, Size result_step, const Operand left, const Operand right, Size rows,
                            Size columns, Size depth, bool add = false, Size column = 0) {
    for (; column + (VECTORS - 1) * LANES < columns; column += VECTORS * LANES)
        for (Size first = 0; first < rows; first += TILE_ROWS) {
            float* target = result + first * result_step + column;
            Tile<VECTORS> tile;
            EACH_IN_TILE(row, part, VECTORS)
                tile[row][part] = add ? load(target + row * result_step + part * LANES) : Floats{};
            for (Size i = 0; i < depth; i++)
                accumulate(tile, left.data + first * left.step + i * left.across, left.step,
                           right.data + column * right.across + i * right.step, LANES * right.across);
            EACH_IN_TILE(row, part, VECTORS) store(target + row * result_step + part * LANES, tile[row][part]);
        }
    if constexpr (VECTORS > 1)
        multiply_padded<VECTORS - 1>(result, result_step, left, right, rows, columns, depth, add, column);
}

// One sequence's work, in a thread's own memory.
struct Sequence {
    const Size* rows;
    Size first, length, size, width, step;  // `width` is the head size padded, and `step` the length padded
    float* unused;

    Sequence(const Array& all_rows, const Size* span, Size head_size)
        : rows(all_rows.at<Size>(span[0])), first(span[1]), length(span[2]), size(head_size),
          width(round_up(size, LANES)), step(round_up(length, 2 * CACHE_LINE) + CACHE_LINE),
          unused(scratch(5 * step * width + QUERIES * (2 * step + 3 * width))) {}

    float* take(Size floats) { return (unused += floats) - floats; }

    // Positions from `start`, as [count, width]. Those past the end are zeros.
    float* gather(float* to, const Array& from, Size head, Size start, Size count) const {
        for (Size i = 0; i < count; i++)
            for (Size j = 0; j < width; j += LANES)
                store(to + i * width + j,
                      start + i < length ? load(from.at(rows[start + i], head) + j, size - j) : Floats{});
        return to;
    }

    // All positions, as panels of [width, LANES].
    Operand transposed(const Array& from, Size head) {
        float* to = take(step * width);
        for (Size i = 0; i < length; i += LANES)
            for (Size j = 0; j < width; j += LANES) {
                Floats square[LANES];
                UNROLLED for (int line = 0; line < LANES; line++)
                    square[line] = i + line < length ? load(from.at(rows[i + line], head) + j, size - j) : Floats{};
                transpose(square);
                UNROLLED for (int line = 0; line < LANES; line++)
                    store(to + i * width + (j + line) * LANES, square[line]);
            }
        return {to, LANES, width};
    }

    void scatter(const float* from, const Array& to, Size head, Size start, Size count, bool add = false) const {
        for (Size i = 0; i < count; i++)
            for (Size j = 0; j < size; j += LANES) {
                float* target = to.at(rows[start + i], head) + j;
                store(target, load(from + i * width + j) + (add ? load(target, size - j) : Floats{}), size - j);
            }
    }

    // The attention weights of `count` queries from `start`, as [QUERIES, step], with zeros for unseen keys.
    void weigh(float* weights, const float* queries, const Operand keys, Size start, Size count, float scale,
               Size window) const {
        multiply_padded(weights, step, {queries, width, 1}, keys, count, start + count, size);
        for (Size i = 0; i < count; i++) {
            float* row = weights + i * step;
            const Size seen = start + i + 1, too_old = seen - least(seen, window);
            const float share = 1 / partition(row + too_old, seen - too_old, scale, true).total;
            if (too_old) memset(row, 0, too_old * sizeof(float));
            for (Size j = 0; j < start + count + TILE_ROWS; j += LANES) store(row + j, load(row + j, seen - j) * share);
        }
    }
};

// A row of `spans` says where a sequence starts in `rows`, the position of its first query, and its length.
extern "C" void attend(const Array& query, const Array& key, const Array& value, const Array& rows, const Array& spans,
                       float scale, Size window, const Array& output) {
    const Size sharing = query.size[1] / key.size[1];
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (Size index = 0; index < spans.size[0]; index++)
        for (Size shared = 0; shared < key.size[1]; shared++) {
            Sequence own(rows, spans.at<Size>(index), key.size[2]);
            const Size width = own.width, step = own.step;
            const Operand keys = own.transposed(key, shared);
            const Operand values{own.gather(own.take(step * width), value, shared, 0, own.length), width, 1};
            float *block = own.take(QUERIES * width), *weights = own.take(QUERIES * step);
            for (Size head = shared * sharing; head < (shared + 1) * sharing; head++)
                for (Size start = own.first; start < own.length; start += QUERIES) {
                    const Size count = least(QUERIES, own.length - start);
                    own.gather(block, query, head, start, QUERIES);
                    own.weigh(weights, block, keys, start, count, scale, window);
                    multiply_padded(block, width, {weights, step, 1}, values, count, width, start + count);
                    own.scatter(block, output, head, start, count);
                }
        }
}

// The weights are computed again, exactly. Restoring them from a saved log-sum fails on scores as large as Pythia's.
extern "C" void attend_backward(const Array& query, const Array& key, const Array& value, const Array& rows,
                                const Array& spans, float scale, Size window, const Array& for_output,
                                const Array& for_query, const Array& for_key, const Array& for_value) {
    const Size sharing = query.size[1] / key.size[1];
#pragma omp parallel for collapse(2) schedule(dynamic) ordered
    for (Size index = 0; index < spans.size[0]; index++)
        for (Size shared = 0; shared < key.size[1]; shared++) {
            Sequence own(rows, spans.at<Size>(index), key.size[2]);
            const Size width = own.width, step = own.step;
            const Operand keys = own.transposed(key, shared), values = own.transposed(value, shared);
            const Operand key_rows{own.gather(own.take(step * width), key, shared, 0, own.length), width, 1};
            float *for_keys = own.take(step * width), *for_values = own.take(step * width);
            float *queries = own.take(QUERIES * width), *for_outputs = own.take(QUERIES * width);
            float *for_queries = own.take(QUERIES * width), *weights = own.take(QUERIES * step);
            float* slopes = own.take(QUERIES * step);
            memset(for_keys, 0, 2 * step * width * sizeof(float));
            for (Size head = shared * sharing; head < (shared + 1) * sharing; head++)
                for (Size start = own.first; start < own.length; start += QUERIES) {
                    const Size count = least(QUERIES, own.length - start), seen = start + count;
                    own.gather(queries, query, head, start, QUERIES);
                    own.weigh(weights, queries, keys, start, count, scale, window);
                    own.gather(for_outputs, for_output, head, start, QUERIES);
                    multiply_padded(slopes, step, {for_outputs, width, 1}, values, count, seen, own.size);
                    // The softmax's backward pass: from the weights' gradient to the scores'.
                    for (Size i = 0; i < count * step; i += step) {
                        Floats terms{};
                        for (Size j = 0; j < seen; j += LANES)
                            terms += load(weights + i + j) * load(slopes + i + j, seen - j);
                        const float mean = sum(terms);
                        for (Size j = 0; j < seen + TILE_ROWS; j += LANES)
                            store(slopes + i + j,
                                  load(weights + i + j) * (load(slopes + i + j, seen - j) - mean) * scale);
                    }
                    multiply_padded(for_values, width, {weights, 1, step}, {for_outputs, width, 1}, seen, width, count,
                                    true);
                    multiply_padded(for_keys, width, {slopes, 1, step}, {queries, width, 1}, seen, width, count, true);
                    multiply_padded(for_queries, width, {slopes, step, 1}, key_rows, count, width, seen);
                    own.scatter(for_queries, for_query, head, start, count);
                }
#pragma omp ordered  // sequences can share rows, and a fixed order makes the sums repeatable
            {
                own.scatter(for_keys, for_key, shared, 0, own.length, true);
                own.scatter(for_values, for_value, shared, 0, own.length, true);
            }
        }
}
