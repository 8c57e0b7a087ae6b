// The two forms that the operands of a matmul can take. A column of `depth` numbers becomes `lines(depth)` words.
// `along` converts one column, and `across` `LANES` of them that lie side by side. Both call `put(line, words)` with
// each vector, and return the scales.
#pragma once
#include "vectors.h"

struct Fp32 {
    static constexpr bool PAIRS = false;

    static Size lines(Size depth) { return depth; }

    template <class Put> INLINE float along(const float* column, Size depth, Put put) {
        for (Size i = 0; i < depth; i += LANES) put(i, load(column + i, depth - i));
        return 1;
    }

    template <class Put> INLINE Floats across(const float* columns, Size depth, Put put) {
        for (Size i = 0; i < depth; i++) put(i, load(columns + i * LANES));
        return splat(1);
    }
};

// Each column is scaled and rounded to integers, which are packed two to a word.
struct Int16 {
    static constexpr bool PAIRS = true;
    // A dot product is at most the product of the two norms, so with norms under 2^15.5 none overflows 32 bits.
    static constexpr float LONGEST = 46000, LARGEST = 32000;

    static Size lines(Size depth) { return parts(depth, 2); }

    template <class Put> INLINE float along(const float* column, Size depth, Put put) {
        const Floats factor = factors_for<true>(column, depth);
        const auto integers = [&](Size i) INLINED { return rounded(load(column + i, depth - i) * factor); };
        for (Size i = 0; i < depth; i += 2 * LANES) put(i / 2, narrowed(integers(i), integers(i + LANES)));
        return 1 / factor[0];
    }

    template <class Put> INLINE Floats across(const float* columns, Size depth, Put put) {
        const Floats factors = factors_for<false>(columns, depth * LANES);
        const auto integers = [&](Size i) INLINED {
            return i < depth ? rounded(load(columns + i * LANES) * factors) : Bits{};
        };
        for (Size i = 0; i < depth; i += 2) put(i / 2, (Floats)((integers(i) & 0xffff) | integers(i + 1) << 16));
        return 1 / factors;
    }

    // Returns a scale factor for each lane or, with `TOGETHER`, the same one in all lanes.
    template <bool TOGETHER> INLINE Floats factors_for(const float* numbers, Size count) {
        Floats peaks[4] = {}, squares[4] = {};  // four accumulators hide the latency
        const auto each = [&](auto use) INLINED {
            Size i = 0;
            for (; i + 4 * LANES <= count; i += 4 * LANES)
                UNROLLED for (int j = 0; j < 4; j++) use(j, load(numbers + i + j * LANES));
            for (; i < count; i += LANES) use(0, load(numbers + i, count - i));
        };
        each([&](int j, Floats x) { peaks[j] = larger(peaks[j], magnitude(x)); });
        const Floats peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
        const Floats factors = LARGEST / larger(TOGETHER ? splat(largest(peak)) : peak, splat(1e-30f));
        each([&](int j, Floats x) { squares[j] += (x * factors) * (x * factors); });
        const Floats total = squares[0] + squares[1] + squares[2] + squares[3];
        // In this order a NaN gets through to the result.
        return factors * (LONGEST / larger(splat(LONGEST), square_root(TOGETHER ? splat(sum(total)) : total)));
    }
};
