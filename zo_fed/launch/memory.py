"""The allocators' settings, for a process that is ours. They cannot be undone."""

import ctypes
import gc
import platform


def tune_allocators() -> None:
    # Importing torch and Transformers makes a million lasting objects. Python's full collections
    # of them, as they grow, would add a second to every command's start.
    gc.set_threshold(2000, 10, 200)
    # Stop glibc from returning each large activation to the kernel and faulting it in again.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**30)
