// Passes over rows of logits, each made while its row is in the cache.
#include <math.h>

#include "arrays.h"
#include "softmax.h"

// Writes the `Partition` of each row of `logits` to that row of `found`.
extern "C" void partitions(const Array& logits, const Array& found, float scale, Size overwrite) {
#pragma omp parallel for schedule(guided) if (logits.size[0] * logits.size[1] > WORTH_THREADS)
    for (Size row = 0; row < logits.size[0]; row++)
        *(Partition*)found.at(row) = logits.is_bf16 ? partition(logits.at<Bf16>(row), logits.size[1], scale, overwrite)
                                                    : partition(logits.at(row), logits.size[1], scale, overwrite);
}

// The sums over a row of what `terms(i)` gives, in parts: one fp32 sum over a vocabulary would drop the small terms.
template <class Terms> INLINE auto sums(Size count, Terms terms) {
    decltype(terms(0)) totals = {};
    for (Size start = 0; start < count; start += 512) {
        decltype(totals) part = {};
        for (Size i = start; i < least(start + 512, count); i += LANES) part += terms(i);
        totals += part;
    }
    return totals;
}

INLINE Floats at_least(Floats values, Bits cutoff) { return values < (Floats)cutoff ? Floats{} : values; }

// Keeps in each row the likeliest tokens that hold `top_p` of it, and writes the least of them to `cutoffs`.
extern "C" void keep_nucleus(const Array& probabilities, const Array& cutoffs, float top_p) {
    const Size count = probabilities.size[1];
#pragma omp parallel for schedule(dynamic) if (probabilities.size[0] * count > WORTH_THREADS)
    for (Size index = 0; index < probabilities.size[0]; index++) {
        float *row = probabilities.at(index), *likely = scratch(count);
        const float mass = sum(sums(count, [&](Size i) { return load(row + i, count - i); }));
        // All such tokens together hold less than the rest of the mass.
        const float too_rare = (1 - top_p) * mass / count;
        Size listed = 0;
        for (Size i = 0; i < count; i++) likely[listed] = row[i], listed += row[i] > too_rare;
        Bits cutoff{};  // positive floats sort like their bit patterns, so it is found bit by bit
        for (uint32_t bit = 1 << 29; bit; bit >>= 1) {
            const Floats held =
                sums(listed, [&](Size i) { return at_least(load(likely + i, listed - i), cutoff | bit); });
            if (sum(held) >= top_p * mass) cutoff |= bit;
        }
        for (Size i = 0; i < count; i += LANES) store(row + i, at_least(load(row + i, count - i), cutoff), count - i);
        *cutoffs.at(index) = ((Floats)cutoff)[0];
    }
}

struct Divergence {
    Floats whole, kept, kept_mass;
    void operator+=(const Divergence& more) { whole += more.whole, kept += more.kept, kept_mass += more.kept_mass; }
};

// For each row: the log-ratio of its target, the KL, and the mean log-ratio of the tokens that reach its floor.
extern "C" void divergences(const Array& owns, const Array& others, const Array& targets, const Array& floors,
                            float scale, const Array& found) {
    const Size count = owns.size[1];
#pragma omp parallel for schedule(dynamic) if (owns.size[0] * count > WORTH_THREADS)
    for (Size row = 0; row < owns.size[0]; row++) {
        float *own = owns.at(row), *other = others.at(row);
        const Partition ours = partition(own, count, scale, false), theirs = partition(other, count, scale, false);
        const float shift = logf(theirs.total / ours.total), floor = fminf(*floors.at(row) * ours.total, 1);
        const auto log_ratios = [&](Size i, Size width) {
            const Floats gaps = (load(own + i, width) - ours.peak) - (load(other + i, width) - theirs.peak);
            return magnitude(gaps) < INFINITY ? gaps * scale + shift : Floats{};  // a banned token is -inf in both
        };
        const Divergence total = sums(count, [&](Size i) {
            const Floats weights = exponential((load_scores(own + i, count - i) - ours.peak) * scale);
            const Floats ratios = log_ratios(i, count - i), kept = weights < floor ? Floats{} : weights;
            return Divergence{weights * ratios, kept * ratios, kept};
        });
        const Size target = *targets.at<Size>(row);
        float* answers = found.at(row);
        answers[0] = 0 <= target && target < count ? log_ratios(target, 1)[0] : NAN;
        answers[1] = sum(total.whole) / ours.total;
        answers[2] = sum(total.kept) / sum(total.kept_mass);
    }
}
