"""A few C++ kernels for x86-64 CPUs. Each has a PyTorch version beside its caller, which runs everywhere else."""
