"""python -m benchmarks.traffic

Count a simulated reference round's launches and bytes as a GPU would have them, without one.
A kernel counts each of its tensors once, as if its cache were perfect.
"""

import random
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from zo_fed.engine.forward import Engine
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import Probes
from zo_fed.engine.weights import Weights
from zo_fed.tasks.batches import Batch, Example
from zo_fed.zo.directions import DirectionSpace
from zo_fed.zo.terms import Directions, Family
from zo_fed.zo.update import Trajectory

META, aten = torch.device("meta"), torch.ops.aten
_NO_KERNEL = (aten.empty, aten.new_empty, aten.empty_like, aten._unsafe_view)
_GATHERS = (aten.index, aten.index_select)


class OnDevice(TorchDispatchMode):
    """Lets the `meta` device stand in for a GPU, and counts the host's waits for it too."""

    def __init__(self) -> None:
        super().__init__()
        self.waits = self.launches = self.bytes = 0
        self.kernels: list[tuple] = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors, kind = _tensors(args), operation.overloadpacket
        to_host = kind in (aten._to_copy, aten.to) and (kwargs or {}).get("device") == _HOST
        if to_host and args[0].is_meta:
            self.waits += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        assert len({t.device for t in tensors if t.dim()}) <= 1, operation
        results = _tensors(result := operation(*args, **kwargs or {}))
        storages = {t.untyped_storage()._cdata for t in tensors}
        is_view = all(t.untyped_storage()._cdata in storages for t in results)
        is_view &= not operation._schema.is_mutable
        if any(t.is_meta for t in results) and not (is_view or kind in _NO_KERNEL):
            self._count(results + (results if kind in _GATHERS else tensors))
        return result

    def launch(self, kernel, grid, *arguments, **options) -> None:
        self.kernels.append((kernel, arguments, options))
        self._count(_tensors(arguments))

    def _count(self, tensors: list[torch.Tensor]) -> None:
        self.launches += 1
        self.bytes += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)


_HOST = torch.device("cpu")


def _tensors(values) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def reference_round(fused: bool, dtype: torch.dtype = torch.float16) -> OnDevice:
    """Two clients' batches as long as SST-2's, at five probes and at none, and then the step."""
    hardware = Hardware(META, dtype, budget=2**32, batched=True, fused=fused)
    with META:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("opt")).requires_grad_(False)
    weights = Weights(model.eval(), hardware)
    engine = Engine(model, weights, hardware)
    space = DirectionSpace(Family(), {n: p.shape for n, p in model.named_parameters()}, META)
    rng, keys = random.Random(0), Directions("direction", 5).keys(0)
    lengths = (3 + int(rng.gammavariate(1.4, 8.5)) for _ in range(64))
    examples = [Example((2, *rng.choices(range(50_000), k=n)), (0,)) for n in lengths]
    probes = Probes(space, np.r_[keys[:1], keys], np.r_[0, np.full(5, 1e-3)])
    with ExitStack() as stack:
        counts = stack.enter_context(OnDevice())
        if fused:
            stack.enter_context(patch("zo_fed.engine.fused.launch", counts.launch))
            counts.bytes += 2 * sum(w.nbytes for w in weights.exact.values())  # read by address
        engine.outcomes(Batch(examples, (5, 6)), probes)
        weights.advance(Trajectory(0, 0).step(keys, np.ones(5), 1e-6), space)
    return counts


if __name__ == "__main__":
    for name, fused in (("Tensor code", False), ("Fused kernels", True)):
        counts = reference_round(fused)
        print(f"{name}: {counts.launches:,} launches, {counts.bytes / 1e9:.1f} GB")
