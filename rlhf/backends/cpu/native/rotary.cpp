// Rotary position embeddings (RoPE). Tensors are [tokens, heads, head size], and the tables [tokens, 1, pairs].
#include "arrays.h"

INLINE void copy_turned(const float* from, float* to, Size size, const float* cos, const float* sin, Size pairs,
                        float direction) {
    for (Size i = 0; i < pairs; i += LANES) {
        const Floats first = load(from + i, pairs - i), second = load(from + pairs + i, pairs - i);
        const Floats along = load(cos + i, pairs - i), across = load(sin + i, pairs - i) * direction;
        store(to + i, first * along - second * across, pairs - i);
        store(to + pairs + i, second * along + first * across, pairs - i);
    }
    for (Size i = 2 * pairs; i < size; i += LANES) store(to + i, load(from + i, size - i), size - i);
}

// Copies all three, and rotates the leading dimensions of each query and key head.
extern "C" void rotate(const Array& query, const Array& key, const Array& value, const Array& new_query,
                       const Array& new_key, const Array& new_value, const Array& cos, const Array& sin,
                       float direction) {
    const Size tokens = query.size[0], heads = query.size[1], size = query.size[2];
#pragma omp parallel for schedule(static) if (3 * tokens * heads * size > WORTH_THREADS)
    for (Size token = 0; token < tokens; token++)
        for (Size head = 0; head < heads; head++) {
            const auto copy = [&](const Array& from, const Array& to, Size pairs) INLINED {
                copy_turned(from.at(token, head), to.at(token, head), size, cos.at(token), sin.at(token), pairs,
                            direction);
            };
            copy(query, new_query, cos.size[2]), copy(key, new_key, cos.size[2]), copy(value, new_value, 0);
        }
}
