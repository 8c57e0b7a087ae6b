"""A few C++ kernels for x86-64 CPUs. Each has a plain twin in `Backend`."""
