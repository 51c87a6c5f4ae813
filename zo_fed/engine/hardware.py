"""Decide where and how a process computes."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from zo_fed.engine import cpu_features
from zo_fed.engine.options import Dtype, HardwareOptions
from zo_fed.engine.process_group import ProcessGroup
from zo_fed.errors import InputError, RunError

log = logging.getLogger(__name__)

# The bytes of weights that each GPU may take.
MaxMemory = dict[int | str, int]

CPU = torch.device("cpu")
# A reference step has six passes, and Python between the kernels runs in one thread at a time.
_MOST_WORKERS = 6
_NATIVE_ON_CPU = {
    "float16": ("amx_fp16",),
    "bfloat16": ("avx512_bf16", "amx_bf16", "bf16"),
}


@dataclass(frozen=True)
class Hardware:
    device: torch.device = CPU
    # Of the matrix products. Everything between them is float32.
    dtype: torch.dtype = torch.float32
    # Whether the products with the base weights are in int8, and whether those of factored probes
    # are in any case. Those only measure slopes, which int8 changes by a few percent.
    int8: bool = False
    int8_nudges: bool = False
    # Bytes for the activations of one pass.
    budget: int = 64 * 2**20
    # One kernel for all directions, which suits a GPU, instead of one buffer that stays in cache.
    batched: bool = False
    # Passes that run side by side, each within the budget.
    workers: int = 1
    offload: bool = False
    compile: bool = False
    # If set, the weights lie there, and a pass fetches each to `device` as it needs it.
    max_memory: MaxMemory | None = None
    group: ProcessGroup = field(default_factory=ProcessGroup)

    @property
    def home(self) -> torch.device:
        """Where the exact weights are kept."""
        return CPU if self.offload else self.device


def choose_hardware(
    dtype: Dtype,
    options: HardwareOptions,
    client_id: int = 0,
    sharing: int = 1,
    group: ProcessGroup | None = None,
) -> Hardware:
    """Set this process up. Clients take GPUs in turn; `sharing` processes divide the cores."""
    group = group or ProcessGroup()
    if group.size > 1 and torch.cuda.is_available():
        client_id = torch.cuda.current_device()
    device = _device(options.device, client_id)
    on_cpu = device.type == "cpu"
    threads = options.threads or max(1, _cores() // sharing)
    torch.set_num_threads(threads)
    # By default cuDNN rounds a float32 convolution's operands to 10 bits, which drowns a slope.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    if options.offload and dtype == "float32":
        raise InputError("--offload needs --model-dtype=float16 or bfloat16")
    if on_cpu and dtype != "float32" and not options.offload:
        capabilities = torch.cpu.get_capabilities()
        if not any(capabilities.get(feature) for feature in _NATIVE_ON_CPU[dtype]):
            log.warning("This CPU has no fast %s, so it computes in float32.", dtype)
            dtype = "float32"
    budget = Hardware.budget if on_cpu or options.offload else 2**32
    budget = options.memory_budget * 2**20 if options.memory_budget else budget
    side_by_side = on_cpu and not (options.offload or options.compile)
    return Hardware(
        device,
        getattr(torch, dtype),
        int8_nudges=on_cpu and cpu_features.INT8,
        budget=budget,
        batched=options.compile or not (on_cpu or options.offload),
        workers=min(threads, _MOST_WORKERS) if side_by_side else 1,
        offload=options.offload,
        compile=options.compile,
        max_memory=_max_memory(device, budget)
        if options.device_map and device.type == "cuda"
        else None,
        group=group,
    )


def _max_memory(device: torch.device, budget: int) -> MaxMemory:
    """Each GPU keeps some memory for applying entries, and `device` more for its passes."""
    free = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())}
    free[device.index] -= 2 * budget
    return {gpu: max(0, int(0.9 * size)) for gpu, size in free.items()}


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # CUDA raises OutOfMemoryError; the CPU's and MPS's allocators a plain RuntimeError.
        signs = ("can't allocate memory", "Cannot allocate memory", "out of memory")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise RunError(f"out of memory: {advice}") from None
        raise


def _device(name: str, client_id: int) -> torch.device:
    gpus = torch.cuda.device_count()
    # The count comes from the driver's management library, which works even if CUDA cannot start.
    if gpus and name.startswith(("auto", "cuda")) and not torch.cuda.is_available():
        problem = (
            f"PyTorch cannot use this machine's GPU. Its driver is probably too old for CUDA "
            f"{torch.version.cuda}: update it, or install a build of torch for the CUDA version "
            "that `nvidia-smi` shows"
        )
        if name != "auto":
            raise InputError(f"--device={name}, but {problem}")
        log.warning("%s. Computing on the CPU.", problem)
        gpus = 0
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    if name == "cuda" and gpus:
        name = f"cuda:{client_id % gpus}"
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= gpus:
            raise InputError(f"--device={name}, but PyTorch sees {gpus} CUDA devices")
        torch.cuda.set_device(device)
    if device.type == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("--device=mps, but PyTorch sees no MPS device")
        return torch.device("mps", 0)  # as its tensors name it; a bare "mps" compares unequal
    return device


_TORCH_THREADS = torch.get_num_threads()  # physical cores, or OMP_NUM_THREADS


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _TORCH_THREADS
    return min(allowed, _TORCH_THREADS)
