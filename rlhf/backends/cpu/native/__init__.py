"""A few C++ kernels for x86-64 CPUs. Each has a reference implementation in `Backend`."""
