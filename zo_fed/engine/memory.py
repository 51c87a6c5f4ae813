"""How much memory a process may use, and how it gives a checkpoint's pages back."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor


def capacity(device: torch.device) -> int:
    """Bytes: a GPU's free memory, or the host's whole memory within the container's limit."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(min([psutil.virtual_memory().total, *cgroup_limits()]))


def free_on_host() -> int:
    return int(min([psutil.virtual_memory().available, *cgroup_limits()]))


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """Those of this process's control groups and their parents, in either version of cgroups."""
    limits, mounts = [], root / "sys/fs/cgroup"
    with suppress(FileNotFoundError):  # not Linux
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group[1:])
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # it is not mounted, or says "max"
                    limits.append(int((mounts / controllers / folder / name).read_text()))
    return limits


def release_pages(tensor: Tensor) -> None:
    """If it is mapped from a file, stop holding it in memory. It must never have been written."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    if sys.platform != "linux" or not tensor.is_cpu or tensor.nbytes < 2**18:
        return
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, _, _, inode, *_ = line.split()
        low, high = (int(address, 16) for address in span.split(b"-"))
        if low <= start and end <= high and int(inode):
            start += -start % mmap.PAGESIZE
            length = (end - start) // mmap.PAGESIZE * mmap.PAGESIZE
            madvise = ctypes.CDLL(None).madvise
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
            return
