"""The options that say where and how a process computes."""

import os
from collections.abc import Sequence
from typing import ClassVar, Literal

from zo_fed.config.section import Clash, Section, option

Dtype = Literal["float32", "float16", "bfloat16", "int8", "nf4"]


class HardwareOptions(Section):
    """Hardware"""

    device: str = option(
        "auto",
        "The device to compute on: auto, cpu, cuda, cuda:N or mps.",
        pattern=r"^(auto|cpu|mps|cuda(:\d{1,2})?)$",
    )
    device_map: Literal["auto"] | None = option(
        None, "Spread the weights of a model that is too large for one GPU over all of them."
    )
    threads: int | None = option(
        None,
        "The number of CPU threads. By default a process uses all cores, or its share of them "
        "when a round's clients are on the master's machine.",
        ge=1,
        le=1024,
    )
    memory_budget: int | None = option(
        None,
        "How many megabytes the activations of one pass may take. Larger work is split, with the "
        "same result. The default is 64 on a CPU, and a sixteenth of a GPU's memory up to 4096.",
        ge=1,
    )
    max_memory: float | None = option(
        None,
        "How many gigabytes this command may use on each device. It decides how many copies of "
        "the model `zo-fed run` starts, and whether trained weights are kept in half precision. "
        "By default all memory may be used.",
        gt=0,
    )
    engine: Literal["auto", "general"] = option(
        "auto",
        "With general, the model runs on its own Transformers forward pass even if the faster "
        "packed engine supports it.",
    )
    fused_kernels: bool = option(
        False,
        "Use Triton kernels for probes and updates, which needs far fewer launches. This is "
        "experimental and needs CUDA.",
    )
    compile: bool = option(
        False, "Run passes through torch.compile, with CUDA graphs on a GPU. This is experimental."
    )

    clashes: ClassVar[Sequence[Clash]] = (
        ("--device-map", "--fused-kernels", "one launch cannot write to several devices"),
        ("--compile", "--fused-kernels", "each is another way to run a pass"),
        ("--device-map", "--compile", "a compiled pass cannot fetch weights from other devices"),
    )


def started_in_process_group() -> bool:
    """Whether `torchrun` or `accelerate launch` started this process as one of several."""
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
