"""Spread independent jobs over a CPU's cores.

Whole jobs side by side beat one job on all cores: no kernel ends in a barrier, and a core that
another program takes delays one job instead of every kernel.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")

_this_thread = threading.local()


def spread(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int) -> list[Result]:
    """`map`, on up to `workers` threads, among which the calling thread's cores are divided."""
    workers = min(workers, len(jobs))
    if workers <= 1:
        return [work(job) for job in jobs]
    cores = max(1, torch.get_num_threads() // workers)

    def run(job: Job) -> Result:
        if getattr(_this_thread, "cores", None) != cores:
            torch.get_num_threads()  # a thread's first call would undo the setting
            torch.set_num_threads(cores)  # under OpenMP, for this thread
            _this_thread.cores = cores
        return work(job)

    return list(_pool(workers).map(run, jobs))


@cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="zo-fed")
