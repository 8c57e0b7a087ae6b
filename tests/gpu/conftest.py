import os

import pytest
import torch
from simulated_cuda.memory import live_bytes


@pytest.fixture(autouse=True)
def peak_bytes(request):
    """Every test here needs a GPU. Gives the most that its tensors have taken so far."""
    if os.environ.get("RLHF_SIMULATE_GPU"):  # for whoever edits these tests without one
        request.getfixturevalue("gpu")
        with live_bytes() as live:
            yield lambda: live.peak
        return
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU here, so nothing was checked on one")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield lambda: torch.cuda.max_memory_allocated() - before
