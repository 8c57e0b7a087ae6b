"""What the suite of all backends cannot see from outside."""

import numpy as np
import pytest
import torch
from kit import matrix
from torch.nn import functional as F
from torch.testing import assert_close

from rlhf.backends.cpu import attention


@pytest.mark.parametrize("seed", range(20))
def test_the_kernel_touches_nothing_beyond_a_slots_past(each_build, seed):
    random = np.random.default_rng(seed)
    size, room = int(random.choice([4, 8, 20, 64, 80, 128])), int(random.choice([1, 17, 300]))
    positions = torch.tensor([0, room - 1, *random.integers(room, size=3)])
    query, key, value = (matrix(random, 5, heads * size).unflatten(1, (heads, size)) for heads in (6, 2, 2))
    cache = torch.full((2, 7, 2, room, size), torch.nan)
    for slot, position in enumerate(positions):
        cache[:, slot, :, :position] = torch.tensor(random.normal(size=(2, 2, position, size)))
    expected = cache.clone()
    output = attention.attend_to_cache(query, key, value, cache, positions, 0.4)
    for slot, position in enumerate(positions):
        expected[:, slot, :, position] = torch.stack([key[slot], value[slot]])
        past = expected[:, slot, :, : position + 1].double()
        alone = F.scaled_dot_product_attention(query[slot, :, None].double(), *past, scale=0.4, enable_gqa=True)
        assert_close(output[slot], alone[:, 0].float())
    assert_close(cache, expected, atol=0, rtol=0, equal_nan=True)
