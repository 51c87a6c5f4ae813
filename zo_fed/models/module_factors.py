"""Factored probes of any module, through hooks on its linear layers.

An example has one loss, however many rows it has in a layer. So a probe moves all of those rows,
and their mean stands for its input.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from zo_fed.engine.overlay import LayerProbes
from zo_fed.engine.taps import Recording, layer_factors
from zo_fed.engine.workers import spread
from zo_fed.errors import InputError
from zo_fed.zo.factors import Factors

# A float32 loss that is smaller says too little about its margin.
_LEAST_LOSS = 1e-3

# From a layer's weight's name, its input and its output to another output, if any.
Hook = Callable[[str, Tensor, Tensor], Tensor | None]


@dataclass(frozen=True)
class ModuleProber:
    model: Callable[[], nn.Module]  # the calling thread's
    losses: Callable[[], Tensor]  # of each example, through that model
    examples: int

    def measure(self, probes: LayerProbes, workers: int) -> Factors:
        recording = Recording(probes.layers, torch.arange(self.examples))

        def record(name: str, x: Tensor, y: Tensor) -> None:
            if x.dim() < 2 or len(x) != self.examples:
                raise InputError(
                    f"factored probes need the examples along the first axis of the input to {name}"
                    f", but it has the shape {list(x.shape)}; leave it out with --trainable"
                )
            by_example = (v.float().reshape(len(x), -1, v.shape[-1]) for v in (x, y))
            recording.see_layer(name, next(by_example).mean(1), next(by_example)[:, 0])

        names = {layer.name for layer in probes.layers}
        at_w = self._run(names, record)
        # A cross-entropy's slope is its margin's, times the chance of a wrong answer.
        wrongness = -torch.expm1(-at_w.clamp(min=_LEAST_LOSS))

        def slopes(job: tuple[str, Tensor]) -> Tensor:
            name, vector = job
            length = probes.mu * (recording.sizes[name].median().item() or 1)
            probed = self._run({name}, lambda _, x, y: y + (length * vector).to(y.dtype))
            return (probed - at_w) / (length * wrongness)

        factors, passes = [], 1
        for layer in probes.layers:
            if layer not in recording.inputs:
                raise InputError(
                    f"the model never calls the layer of {layer.name}, so it cannot be probed; "
                    "leave it out with --trainable"
                )
            rows = spread(slopes, [(layer.name, vector) for vector in layer.outputs], workers)
            stacked = torch.stack(rows, 1) if rows else at_w.new_zeros(self.examples, 0)
            inputs = recording.inputs[layer]
            factors.append(layer_factors(stacked, inputs, inputs, recording.sizes[layer.name]))
            passes += len(rows)
        losses = at_w.cpu().double().numpy().clip(min=1e-30)
        margins = losses + np.log(-np.expm1(-losses))
        return Factors(factors, margins, np.ones(self.examples), passes * self.examples)

    @torch.no_grad()
    def _run(self, names: set[str], hook: Hook) -> Tensor:
        with ExitStack() as hooks:
            for name in names:
                layer = self.model().get_submodule(name.rpartition(".")[0])

                def call(
                    _: nn.Module, args: tuple[Tensor], y: Tensor, name: str = name
                ) -> Tensor | None:
                    return hook(name, args[0], y)

                hooks.enter_context(layer.register_forward_hook(call))
            return self.losses()
