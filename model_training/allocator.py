"""Process-wide memory settings that spare training its page faults. Only the command makes them, never the library."""

import ctypes
import os
import platform

# glibc's `mallopt` numbers, the variables through which a user may have set them already, and our values.
_MALLOC_SETTINGS = ((-1, "MALLOC_TRIM_THRESHOLD_", 1 << 30), (-3, "MALLOC_MMAP_THRESHOLD_", 1 << 25))


def tune_allocator() -> None:
    """Must come before PyTorch allocates anything."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # a fault for every 2 MiB, in place of every 4 KiB
    if platform.libc_ver()[0] == "glibc":
        # Else the activations go back to the system after each backward pass.
        for number, variable, value in _MALLOC_SETTINGS:
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(number, value)
