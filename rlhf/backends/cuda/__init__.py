"""NVIDIA's GPUs, with the plain operations."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rlhf.backends.base import Backend


class CudaBackend(Backend):
    is_gpu = True
    steps_per_look = 8  # looking at the tokens stalls a GPU, so a finished row may run on for a few

    def total_memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def fast_precisions(self) -> list[str]:
        return ["bf16", "fp16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]

    def upload(self, values: ArrayLike, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.as_tensor(np.asarray(values)).to(dtype).pin_memory().to(self.device, non_blocking=True)


BACKEND = CudaBackend
