"""Lets DeepSpeed and Accelerate see the simulated GPU, for the rest of the process."""

import importlib
import os

import torch

from simulated_cuda.device import GPU
from simulated_cuda.streams import Event


def load():
    """Must come before `simulated_gpu`, and before anything else imports DeepSpeed."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    comm = importlib.import_module("deepspeed.comm.torch")
    comm.build_shm_op = lambda: None  # its shared-memory all-reduce would go round the dispatcher
    comm._needs_cpu_staging = lambda *_: False  # gloo stands for NCCL here
    _accelerator().Event = Event


def install():
    """Must come inside `simulated_gpu`."""
    kind = _accelerator()
    kind.device_name = lambda self, index=None: "cuda" if index is None else f"cuda:{index}"
    kind.current_device_name = lambda self: str(GPU)
    kind.current_device = lambda self: GPU.index
    kind.on_accelerator = lambda self, tensor: tensor.is_cuda
    kind.is_fp16_supported = lambda self: True
    kind.pin_memory = lambda self, tensor, *_, **__: tensor.pin_memory()
    for name, dtype in {"Float": torch.float32, "Byte": torch.uint8, "Long": torch.int64, "Int": torch.int32}.items():
        setattr(
            kind, f"{name}Tensor", property(lambda _, dtype=dtype: lambda v: torch.tensor(v, dtype=dtype, device=GPU))
        )


def _accelerator():
    return type(importlib.import_module("deepspeed.accelerator").get_accelerator())
