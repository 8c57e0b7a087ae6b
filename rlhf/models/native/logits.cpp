// Passes over rows of logits, each made while its row is in the cache.
#include "arrays.h"
#include "softmax.h"

// Writes the `Partition` of each row of `logits` to that row of `found`.
extern "C" void partitions(const Array& logits, const Array& found, float scale, Size overwrite) {
#pragma omp parallel for schedule(guided) if (logits.size[0] * logits.size[1] > WORTH_THREADS)
    for (Size row = 0; row < logits.size[0]; row++)
        *(Partition*)found.at(row) = logits.is_bf16 ? partition(logits.at<Bf16>(row), logits.size[1], scale, overwrite)
                                                    : partition(logits.at(row), logits.size[1], scale, overwrite);
}
