// Attention for one new token in each slot of a KV cache. Its cost is that of reading the cache.
#include "arrays.h"
#include "softmax.h"

constexpr Size POSITIONS_AHEAD = 8;

// `query`, `key`, `value` and `output` are [slots, heads, head size].
// The caches are [slots, heads, positions, head size]. The key and value are written at their slot's position.
extern "C" void attend_to_cache(const Array& query, const Array& key, const Array& value, const Array& keys,
                                const Array& values, const Array& positions, float scale, Size window,
                                const Array& output) {
    const Size size = key.size[2], sharing = query.size[1] / key.size[1];
#pragma omp parallel for collapse(2) schedule(guided)
    for (Size slot = 0; slot < key.size[0]; slot++)
        for (Size shared = 0; shared < key.size[1]; shared++) {
            const Size last = *positions.at<Size>(slot), seen = least(last + 1, window), oldest = last + 1 - seen;
            memcpy(keys.at(slot, shared, last), key.at(slot, shared), size * sizeof(float));
            memcpy(values.at(slot, shared, last), value.at(slot, shared), size * sizeof(float));
            float* const weights = scratch(seen);
            for (Size head = shared * sharing; head < (shared + 1) * sharing; head++) {
                const float* const asked = query.at(slot, head);
                for (Size i = 0; i < seen; i++) {
                    const float* known = keys.at(slot, shared, oldest + i);
                    const float* wanted_soon = values.at(slot, shared, oldest + i);
                    Floats terms{};
                    for (Size j = 0; j < size; j += LANES) {
                        __builtin_prefetch(known + POSITIONS_AHEAD * size + j);
                        __builtin_prefetch(wanted_soon + j, 0, 2);
                        terms += load(asked + j, size - j) * load(known + j, size - j);
                    }
                    weights[i] = sum(terms);
                }
                const float share = 1 / partition(weights, seen, scale, true).total;
                for (Size j = 0; j < size; j += 4 * LANES) {
                    Floats mixed[4] = {};
                    for (Size i = 0; i < seen; i++)
                        UNROLLED for (int part = 0; part < 4; part++) {
                            const Size first = j + part * LANES;
                            mixed[part] += weights[i] * load(values.at(slot, shared, oldest + i) + first, size - first);
                        }
                    UNROLLED for (int part = 0; part < 4; part++)
                        store(output.at(slot, head) + j + part * LANES, mixed[part] * share, size - j - part * LANES);
                }
            }
        }
}
