// Matmuls. The threads pack one operand together and keep it. Then each passes strips of the other along it.
#include <omp.h>

#include <algorithm>
#include <atomic>

#include "formats.h"
#include "strips.h"

constexpr Size BLOCK_DEPTH = 640;  // two strips this deep stay in the L2 cache
constexpr Size KEPT_FLOATS = 1 << 19;  // as many blocks as fit are packed at once

INLINE Size block_depth(Size depth) { return round_up(parts(depth, parts(depth, BLOCK_DEPTH)), 2 * LANES); }

// An operand, [depth, width], cut into blocks of its depth and strips of its width.
template <class Format, class Side> struct Cut {
    Matrix whole;
    Size depth = block_depth(whole.rows), blocks = parts(whole.rows, depth), strips = parts(whole.columns, Side::WIDTH);
    Size strip_floats = Side::floats(Format::lines(depth));

    Size lines(Size block) const { return Format::lines(piece(block, 0).rows); }
    Size place_ahead(Size block, Size strip) const { return (strip * blocks + block) * strip_floats; }
    float* stage() const { return scratch<1>(Incoming<Format, Side>::stage_floats(depth)); }

    Matrix piece(Size block, Size strip) const {
        return whole.block(block * depth, depth, strip * Side::WIDTH, Side::WIDTH);
    }

    void pack(Size block, Size strip, float* to) const {
        Incoming<Format, Side>(piece(block, strip), stage()).pack(to);
    }
};

// Meanwhile it prefetches the tile's part of the result, and the next passing strip.
template <bool PAIRS, class Next>
INLINE void sum_tile(Tile<>& tile, const float* left, const float* right, Size lines, const Matrix target, Next& next) {
    for (Size round = 0; round < lines / LANES; round++, left += LANES * TILE_ROWS, right += LANES * TILE_COLUMNS) {
        if (round < TILE_ROWS)
            UNROLLED for (Size i = 0; i < TILE_COLUMNS; i += CACHE_LINE)
                __builtin_prefetch(target.data + round * target.row_step + i, 1, 2);
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (i % FETCH_EVERY == FETCH_EVERY / 2) next.fetch();
            accumulate<PAIRS>(tile, left + i, LANES, right + i * TILE_COLUMNS, LANES);
        }
    }
    for (Size i = 0; i < lines % LANES; i++) accumulate<PAIRS>(tile, left + i, LANES, right + i * TILE_COLUMNS, LANES);
}

template <bool PAIRS, class Next>
static void multiply_strips(const Matrix result, const LeftStrip left, const RightStrip right, const float* bias,
                            bool add, Next& next) {
    for (Size first = 0; first < result.rows; first += TILE_ROWS, next.settle())
        for (Size column = 0; column < result.columns; column += TILE_COLUMNS) {
            const Matrix target = result.block(first, TILE_ROWS, column, TILE_COLUMNS);
            Tile<> tile = {};
            sum_tile<PAIRS>(tile, left.panel(first), right.panel(column), left.lines, target, next);
            const auto finish = [&](Size rows, Size columns) INLINED {
                EACH_IN_TILE(row, part, TILE_VECTORS) if (row < rows) {
                    const Size at = column + part * LANES, count = columns - part * LANES;
                    float* to = target.data + row * target.row_step + part * LANES;
                    Floats values = tile[row][part];
                    if (PAIRS) values = from_integers(values) * left.scales[first + row] * load(right.scales + at);
                    asm("" : "+v"(values));  // or the compiler fuses the scale with the next sum, in some rows only
                    if (bias) values += load(bias + at, count);
                    store(to, add ? values + load(to, count) : values, count);
                }
            };
            if (target.rows == TILE_ROWS && target.columns == TILE_COLUMNS) finish(TILE_ROWS, TILE_COLUMNS);
            else finish(target.rows, target.columns);
        }
}

// A task is one passing strip, against all the kept ones or, if the threads would have too few tasks, a share of them.
template <class Format, class Kept, class Passing>
static void multiply(const Matrix result, const Cut<Format, Kept> kept, const Cut<Format, Passing> passing,
                     float* prepacked, const Array* bias, bool add) {
    const Size block_floats = kept.strips * kept.strip_floats;
    const Size span = std::clamp<Size>(KEPT_FLOATS / block_floats, 1, kept.blocks);
    const Size share = parts(kept.strips, parts(4 * omp_get_max_threads(), passing.strips));
    const Size shares = parts(kept.strips, share), tasks = passing.strips * shares;
    const Size kept_panels = parts(least(kept.whole.columns, share * Kept::WIDTH), Kept::PANEL);
    const Size fetches = kept_panels * (Passing::WIDTH / Passing::PANEL) * parts(kept.lines(0), FETCH_EVERY);
    float* const all_kept = scratch<2>(span * block_floats);
    const auto kept_at = [&](Size block, Size strip) {
        return all_kept + block % span * block_floats + strip * kept.strip_floats;
    };
    const auto ready_at = [&](Size task, Size block) { return prepacked + passing.place_ahead(block, task / shares); };
    const auto incoming = [&](Size task, Size block) {
        const Matrix from = task >= tasks ? Matrix{}
                            : prepacked   ? Matrix{ready_at(task, block), passing.strip_floats, 1, 1, 0}
                                          : passing.piece(block, task / shares);
        return Incoming<Format, Passing>(from, passing.stage(), fetches);
    };
    const auto pass_along = [&](Size task, Size block, float* own, Incoming<Format, Passing>& next) INLINED {
        const Size strip = task / shares, first = task % shares * share, lines = kept.lines(block);
        for (Size index = first; index < least(first + share, kept.strips); index++) {
            const LeftStrip left{Kept::LEFT ? kept_at(block, index) : own, lines};
            const RightStrip right{Kept::LEFT ? own : kept_at(block, index), lines};
            const Size row = (Kept::LEFT ? index : strip) * left.WIDTH;
            const Size column = (Kept::LEFT ? strip : index) * right.WIDTH;
            multiply_strips<Format::PAIRS>(result.block(row, left.WIDTH, column, right.WIDTH), left, right,
                                           bias && !block ? bias->at(column) : nullptr, add || block, next);
        }
    };
    std::atomic<Size> claimed;
#pragma omp parallel if (passing.whole.rows * result.columns * parts(result.rows, TILE_ROWS) > WORTH_THREADS)
    for (Size start = 0; start < kept.blocks; start += span) {
        const Size end = least(start + span, kept.blocks);
#pragma omp master
        claimed = 0;
#pragma omp for collapse(2) schedule(dynamic)
        for (Size block = start; block < end; block++)
            for (Size strip = 0; strip < kept.strips; strip++) kept.pack(block, strip, kept_at(block, strip));
        Size following = claimed++;
        for (auto next = incoming(following, start); following < tasks;)
            for (Size task = following, block = start; block < end; block++) {
                float* const own = prepacked ? ready_at(task, block) : next.pack(scratch(passing.strip_floats)).scales;
                next = block + 1 < end ? incoming(task, block + 1) : incoming(following = claimed++, start);
                pass_along(task, block, own, next);
            }
        if (end < kept.blocks) {
#pragma omp barrier
        }
    }
}

template <class Format>
static void multiply(const Matrix result, const Matrix left, const Matrix right, float* prepacked, const Array* bias,
                     bool add) {
    const Cut<Format, LeftStrip> lefts{left.transposed()};
    const Cut<Format, RightStrip> rights{right};
    if (prepacked || result.rows <= 2 * result.columns) multiply(result, lefts, rights, prepacked, bias, add);
    else multiply(result, rights, lefts, nullptr, bias, add);
}

template <class Format> static Size pack_ahead(const Matrix right, float* to) {
    const Cut<Format, RightStrip> cut{right};
    if (to)
#pragma omp parallel for collapse(2) schedule(guided) if (right.rows * right.columns > WORTH_THREADS)
        for (Size strip = 0; strip < cut.strips; strip++)
            for (Size block = 0; block < cut.blocks; block++)
                cut.pack(block, strip, to + cut.place_ahead(block, strip));
    return cut.place_ahead(0, cut.strips);
}

// Returns how many floats `packed` needs, and fills it if it is given.
extern "C" Size prepack(const Array& right, const Array* packed, Size int16) {
    return (int16 ? pack_ahead<Int16> : pack_ahead<Fp32>)(Matrix::of(right), packed ? packed->at() : nullptr);
}

// result = left @ right + bias, or += if `add`. The rows of `result`, and either axis of the others, are contiguous.
extern "C" void matmul(const Array& result, const Array& left, const Array& right, const Array* prepacked,
                        const Array* bias, Size add, Size int16) {
    float* const packed = prepacked ? prepacked->at() : nullptr;
    if (int16) multiply<Int16>(Matrix::of(result), Matrix::of(left), Matrix::of(right), packed, bias, add);
    else multiply<Fp32>(Matrix::of(result), Matrix::of(left), Matrix::of(right), packed, bias, add);
}

extern "C" Size is_zen3_or_later() { return __builtin_cpu_is("amd") && __builtin_cpu_supports("vpclmulqdq"); }
