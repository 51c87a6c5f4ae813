"""Decide where and how a process computes."""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from zo_fed.engine import cpu_features
from zo_fed.engine.memory import capacity
from zo_fed.engine.options import Dtype, HardwareOptions
from zo_fed.engine.process_group import ProcessGroup
from zo_fed.errors import InputError, RunError

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
# A reference step has six passes, and Python between the kernels runs in one thread at a time.
_MOST_WORKERS = 6
# For the interpreter, its libraries and the data; or for a GPU's context.
PROCESS_BYTES = 7 * 10**8
MEMORY_ADVICE = "lower --memory-budget, or choose a smaller --model-dtype"


@dataclass(frozen=True)
class Hardware:
    device: torch.device = CPU
    # Of the matrix products. Everything between them is float32.
    dtype: torch.dtype = torch.float32
    # Of the matrices that are not trained.
    storage: Dtype = "float32"
    # Whether the products with the base weights are in int8, and whether those of factored probes
    # are in any case. Those only measure slopes, which int8 changes by a few percent.
    int8: bool = False
    int8_nudges: bool = False
    # Bytes for the activations of one pass.
    budget: int = 64 * 2**20
    # One kernel for all directions, which suits a GPU, instead of one buffer that stays in cache.
    batched: bool = False
    # The kernels of fused.py.
    fused: bool = False
    # Passes that run side by side, each within the budget.
    workers: int = 1
    compile: bool = False
    # Whether the packed engine runs the models that it can.
    packs: bool = True
    # The bytes that weights may take on each device, if that is limited. With several devices, a
    # pass fetches each weight to `device` as it needs it.
    memory: Mapping[torch.device, int] = field(default_factory=dict)
    group: ProcessGroup = field(default_factory=ProcessGroup)

    @property
    def rounds(self) -> bool:
        """Whether products are less precise than float32."""
        return self.int8 or self.dtype != torch.float32

    @property
    def overhead(self) -> int:
        """The bytes that a replica takes on `device` beside its weights."""
        return PROCESS_BYTES + 2 * self.workers * self.budget

    def fits(self, weight_bytes: float) -> bool:
        return not self.memory or weight_bytes + self.overhead <= sum(self.memory.values())

    def in_float32(self) -> "Hardware":
        return replace(self, dtype=torch.float32, int8=False)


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
    threads = options.threads or max(1, cores() // sharing)
    torch.set_num_threads(threads)
    # By default cuDNN rounds a float32 convolution's operands to 10 bits, which drowns a slope.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    if options.fused_kernels and device.type != "cuda":
        raise InputError(f"--fused-kernels needs a CUDA device, and this process has {device}")
    budget = Hardware.budget if on_cpu else min(2**32, _whole_memory(device, options) // 16)
    devices = [device]
    if options.device_map and device.type == "cuda":
        devices = [torch.device("cuda", gpu) for gpu in range(torch.cuda.device_count())]
    return Hardware(
        device,
        _of_products(dtype, on_cpu),
        storage=dtype,
        int8=dtype == "int8" and (device.type == "cuda" or (on_cpu and cpu_features.INT8)),
        int8_nudges=on_cpu and cpu_features.INT8 and dtype != "nf4",
        budget=options.memory_budget * 2**20 if options.memory_budget else budget,
        batched=options.compile or not on_cpu,
        fused=options.fused_kernels,
        workers=min(threads, _MOST_WORKERS) if on_cpu and not options.compile else 1,
        compile=options.compile,
        packs=options.engine == "auto",
        memory={each: memory_of(each, options) for each in devices},
        group=group,
    )


def memory_of(device: torch.device, options: HardwareOptions) -> int:
    return int(min(capacity(device), (options.max_memory or math.inf) * 1e9))


def _whole_memory(device: torch.device, options: HardwareOptions) -> int:
    """Unlike the free memory, it is the same for every replica on the device."""
    if device.type != "cuda" or options.max_memory:
        return memory_of(device, options)
    return int(torch.cuda.get_device_properties(device).total_memory)


def _of_products(dtype: Dtype, on_cpu: bool) -> torch.dtype:
    """With int8, the precision of those products that cannot use it."""
    if dtype in ("float32", "int8"):
        return torch.float32
    if dtype == "nf4":
        return torch.bfloat16 if cpu_features.BFLOAT16 or not on_cpu else torch.float32
    if on_cpu and not (cpu_features.FLOAT16 if dtype == "float16" else cpu_features.BFLOAT16):
        log.warning("This CPU has no fast %s, so it computes in float32.", dtype)
        return torch.float32
    return torch.float16 if dtype == "float16" else torch.bfloat16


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


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _TORCH_THREADS
    return min(allowed, _TORCH_THREADS)
