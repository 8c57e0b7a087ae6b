// The softmax of one row.
#pragma once
#include "vectors.h"

struct Partition {
    float peak, total;  // the largest score, and the sum of e^(scale * (score - peak))
};

template <class Number> INLINE Floats load_scores(const Number* from, Size count) {
    if (count >= LANES) return load(from);
    static constexpr float LANE[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(LANE) < (float)count ? load(from, count) : splat(-__builtin_inff());
}

// With `overwrite`, leaves the terms of the total in place of the scores.
template <class Number> INLINE Partition partition(Number* scores, Size count, float scale, bool overwrite) {
    Floats peaks = load_scores(scores, count);
    for (Size i = LANES; i < count; i += LANES) peaks = larger(peaks, load_scores(scores + i, count - i));
    const float peak = largest(peaks);
    double total = 0;
    for (Size start = 0; start < count; start += 256) {  // one fp32 sum over a vocabulary would drop the small terms
        Floats part{};
        for (Size i = start; i < least(start + 256, count); i += LANES) {
            const Floats terms = exponential((load_scores(scores + i, count - i) - peak) * scale);
            if (overwrite) store(scores + i, terms, count - i);
            part += terms;
        }
        total += sum(part);
    }
    return {peak, (float)total};
}
