"""Process-wide allocator settings that reduce page faults in training. Only the CLI sets them, not the library."""

import ctypes
import os
import platform

# glibc's `mallopt` numbers, the variables through which a user may have set them already, and our values.
_MALLOC_SETTINGS = ((-1, "MALLOC_TRIM_THRESHOLD_", 1 << 30), (-3, "MALLOC_MMAP_THRESHOLD_", 1 << 25))


def tune_allocator() -> None:
    """Call this before PyTorch allocates anything."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: one fault per 2 MiB instead of per 4 KiB
    if platform.libc_ver()[0] == "glibc":
        # Otherwise the activations' memory is returned to the OS after each backward pass.
        for number, variable, value in _MALLOC_SETTINGS:
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(number, value)
