"""A simulated CUDA device. It says nothing about time, CUDA's rounding or real kernels."""

from simulated_cuda.device import GPU, DeviceFault, counting, on_gpu, simulated_gpu

__all__ = ["GPU", "DeviceFault", "counting", "on_gpu", "simulated_gpu"]
