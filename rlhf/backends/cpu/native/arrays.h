// Tensors as `library.py` hands them over, and working memory.
#pragma once
#include <vector>

#include "vectors.h"

constexpr Size WORTH_THREADS = 1 << 15;  // numbers to read, under which one thread is faster

struct Array {
    void* data;
    Size is_bf16, size[4], step[4];

    template <class Number = float> Number* at(Size i = 0, Size j = 0, Size k = 0) const {
        return (Number*)data + i * step[0] + j * step[1] + k * step[2];
    }
};

// Each thread keeps its own from call to call, one for each `USE`.
template <int USE = 0> inline float* scratch(Size floats) {
    struct alignas(64) CacheLine {
        float numbers[CACHE_LINE];
    };
    static thread_local std::vector<CacheLine> lines;
    if ((Size)lines.size() < parts(floats, CACHE_LINE)) lines.resize(parts(floats, CACHE_LINE));
    return (float*)lines.data();
}
