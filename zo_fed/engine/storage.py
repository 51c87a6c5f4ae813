"""Where each parameter of a replica lies, and in what form."""

import copy
import threading
from collections.abc import Collection
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from zo_fed.engine.hardware import Hardware
from zo_fed.engine.memory import release_pages
from zo_fed.engine.quantized import FORMATS, Int8Matrix, Quantized
from zo_fed.engine.workers import spread
from zo_fed.zo.directions import as_matrix

# A parameter's bytes, for each --model-dtype. nf4 has a float32 scale for every 64.
BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "nf4": 0.5 + 4 / 64}


class Storage:
    """Each parameter, seen as a matrix, is held once: either `exact` in float32, or `compact`.

    The model's own parameter shares an exact tensor's memory. Of a compact one it keeps the shape.
    """

    def __init__(self, model: nn.Module, hardware: Hardware) -> None:
        self.hardware, self._parameters = hardware, dict(model.named_parameters())
        self.shapes = {name: as_matrix(p.shape) for name, p in self._parameters.items()}
        self.exact: dict[str, Tensor] = {}
        self.compact: dict[str, Tensor | Quantized] = {}
        # The base values of the compact ones. They are mapped from the file, and take no memory.
        self.checkpoint: dict[str, Tensor] = {}
        self._homes = _homes(self._parameters, hardware)
        self._linear = linear_matrices(model)
        self._in_int8: dict[str, Int8Matrix] = {}
        self._lock = threading.Lock()
        spread(self._place, list(self._parameters), hardware.workers)

    def read(self, name: str, rows: Tensor | None = None) -> Tensor:
        """A tensor or some of its rows, on the device that computes."""
        weight = self.exact[name] if name in self.exact else self.compact[name]
        if not isinstance(weight, Tensor):
            weight = weight.dense(self.hardware.dtype)
            weight = weight.T if self._linear[name] else weight
        return (weight if rows is None else weight[rows.to(weight.device)]).to(self.hardware.device)

    def in_int8(self, name: str) -> Int8Matrix:
        """A linear layer's matrix. Unless it is held so, it is rounded anew after each write."""
        if isinstance(held := self.compact.get(name), Int8Matrix):
            return held
        with self._lock:
            if name not in self._in_int8:
                weight = self._oriented(name, self.read(name))
                self._in_int8[name] = Int8Matrix(weight, self.hardware.device)
            return self._in_int8[name]

    def make_exact(self, names: Collection[str]) -> None:
        for name in [name for name in names if name in self.compact]:
            del self.compact[name]
            self._hold_exactly(name, self.checkpoint.pop(name))

    def bytes_with_exact(self, names: Collection[str]) -> float:
        """What the parameters would take, if these were exact too."""
        exact = {*names, *self.exact}
        return weight_bytes(self._parameters, self._linear, exact, self.hardware.storage)

    def written(self, name: str) -> None:
        self._in_int8.pop(name, None)

    def with_copies(self, names: Collection[str]) -> Self:
        """These exact tensors are its own, and it shares the others."""
        other = copy.copy(self)
        other.exact = self.exact | {name: self.exact[name].clone() for name in names}
        other._in_int8 = dict(self._in_int8)
        return other

    def _place(self, name: str) -> None:
        parameter, form, home = self._parameters[name], self.hardware.storage, self._homes[name]
        base = parameter.data.contiguous().view(self.shapes[name])
        if form == "float32" or _always_exact(name, parameter):
            self._hold_exactly(name, base)
            return
        if form not in FORMATS:
            self.compact[name] = base.to(home, getattr(torch, form), copy=True)
        elif name in self._linear:
            self.compact[name] = FORMATS[form](self._oriented(name, base), home)
        else:  # an embedding or the head
            half = base.dtype if base.itemsize == 2 else torch.float16
            self.compact[name] = base.to(home, half, copy=True)
        self.checkpoint[name] = base
        release_pages(base)
        parameter.data = torch.zeros((), device=home).expand(parameter.shape)

    def _hold_exactly(self, name: str, base: Tensor) -> None:
        self.exact[name] = exact = base.to(self._homes[name], torch.float32)
        if exact is base:
            # A checkpoint is mapped copy-on-write. Owning each page now keeps that cost out of the
            # first round, and a later change to the file out of the weights.
            exact.mul_(1)
        else:
            release_pages(base)
        self._parameters[name].data = exact.view(self._parameters[name].shape)

    def _oriented(self, name: str, weight: Tensor) -> Tensor:
        return weight.T if self._linear[name] else weight


def linear_matrices(model: Any) -> dict[str, bool]:
    """The matrices of linear layers but a language model's head, and if each is `[in, out]`."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return {
        f"{name}.weight": isinstance(layer, Conv1D)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    }


def weight_bytes(
    parameters: dict[str, nn.Parameter], linear: Collection[str], exact: Collection[str], form: str
) -> float:
    def each(name: str) -> float:
        if name in exact or _always_exact(name, parameters[name]):
            return 4
        return BYTES[form] if name in linear else max(2, BYTES[form])

    return sum(each(name) * parameter.numel() for name, parameter in parameters.items())


def is_adapter(name: str) -> bool:
    return ".lora_" in name or name.startswith("prompt_encoder.")


def _always_exact(name: str, parameter: Tensor) -> bool:
    return parameter.dim() < 2 or is_adapter(name)


def _homes(parameters: dict[str, nn.Parameter], hardware: Hardware) -> dict[str, torch.device]:
    """With several devices, each takes a share of the parameters by its memory, in their order."""
    if len(hardware.memory) < 2:
        return dict.fromkeys(parameters, hardware.device)
    sizes = torch.tensor([parameter.numel() for parameter in parameters.values()])
    room = torch.tensor(list(hardware.memory.values()), dtype=torch.float64)
    middles = (sizes.cumsum(0) - sizes / 2).double() / sizes.sum()
    numbers = torch.bucketize(middles, room.cumsum(0)[:-1] / room.sum()).tolist()
    devices = list(hardware.memory)
    return {name: devices[number] for name, number in zip(parameters, numbers, strict=True)}
