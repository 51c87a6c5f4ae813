"""Factored probes of any model, through hooks on its linear layers.

A probe adds a vector to a layer's output at the reads. Where those are unknown, it moves all of an
example's rows, and their mean stands for its input. A layer's probes share the pass below it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from zo_fed.engine.general.passes import Passes
from zo_fed.engine.general.shell import Job
from zo_fed.engine.overlay import LayerProbes, LayerVectors, Overlay
from zo_fed.engine.taps import Recording, layer_factors
from zo_fed.engine.workers import spread
from zo_fed.errors import InputError
from zo_fed.zo.factors import Factors


@dataclass(frozen=True)
class Probed:
    """Some examples that run together."""

    # Each read's margin; or without `reads`, each example's.
    margins: Job
    examples: int
    size: int  # bytes of one pass's activations
    # With one row for each position of each example: which are read, and which are no padding.
    reads: Tensor | None = None
    real: Tensor | None = None


def margins_of(logits: Tensor, targets: Tensor) -> Tensor:
    right = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)
    own = logits.gather(1, targets[:, None])[:, 0]
    return logits.masked_fill(right, -torch.inf).logsumexp(1) - own


def measure(passes: Passes, probed: Probed, probes: LayerProbes, workers: int = 1) -> Factors:
    overlay, recording = Overlay(probes.weights), Recording(probes.layers, torch.zeros(0))
    names, real, reads = {layer.name for layer in probes.layers}, probed.real, probed.reads
    work: list[tuple[str, int]] = []  # each product's multiply-adds, in their order

    def record(name: str, x: Tensor, y: Tensor) -> None:
        work.append((name, x.numel() * y.shape[-1]))
        if name not in names:
            return
        rows = x.numel() // x.shape[-1]
        if x.dim() < 2 or (len(x) != probed.examples if real is None else rows != len(real)):
            raise InputError(
                f"factored probes need the examples along the first axis of the input to {name}"
                f", but it has the shape {list(x.shape)}; leave it out with --trainable"
            )
        if reads is None:
            x, y = (v.reshape(len(x), -1, v.shape[-1]) for v in (x, y))
            x, y = x.mean(1), y[:, 0]
        recording.see_layer(name, x, y)

    def plain(model: nn.Module) -> Tensor:
        with hooked(model, list(passes.shell.linear), record):
            return probed.margins(model)

    at_w = passes.shell.run(plain, overlay)
    at_reads = (
        1
        if real is None or reads is None
        else torch.zeros_like(real).index_fill(0, reads, 1)[:, None]
    )

    def slopes(job: tuple[LayerVectors, Tensor]) -> Tensor:
        layer, vectors = job
        sizes = recording.sizes[layer.name]
        length = probes.mu * ((sizes if reads is None else sizes[reads]).median().item() or 1)

        def nudged(model: nn.Module, vector: Tensor) -> Tensor:
            def nudge(_: str, x: Tensor, y: Tensor) -> Tensor:
                return (y.reshape(-1, len(vector)) + at_reads * vector).view(y.shape)

            with hooked(model, [layer.name], nudge):
                return probed.margins(model)

        # The first copy gets zeros. Below float32, each pass needs its own.
        steps, exact = pad(length * vectors, (0, 0, 1, 0)), passes.hardware.in_float32()
        margins = passes.vectorised(nudged, overlay, steps)
        if margins is None:
            margins = torch.stack(
                [passes.shell.run(lambda m, v=step: nudged(m, v), overlay, exact) for step in steps]  # type: ignore[misc]
            )
        return (margins[1:] - margins[0]) / length

    factors, spent = [], float(whole := sum(size for _, size in work))
    copies = max(1, passes.hardware.budget // probed.size - 1)
    for layer in probes.layers:
        if layer not in recording.inputs:
            raise InputError(
                f"the model never calls the layer of {layer.name}, so it cannot be probed; "
                "leave it out with --trainable"
            )
        parts = layer.outputs.split(copies) if len(layer.outputs) else ()
        rows = spread(slopes, [(layer, vectors) for vectors in parts], workers)
        inputs, sizes = recording.inputs[layer], recording.sizes[layer.name]
        own = (
            (inputs, inputs, sizes) if reads is None else (inputs[reads], inputs[real], sizes[real])
        )
        factors.append(layer_factors(torch.cat([at_w[None][:0], *rows]).T, *own))
        after = sum(size for _, size in work[[name for name, _ in work].index(layer.name) + 1 :])
        shares = passes.can_vectorise
        spent += sum(whole + len(part) * (after if shares else whole) for part in parts)
    margins = at_w.cpu().double().numpy()
    return Factors(factors, margins, np.ones(len(margins)), probed.examples * spent / whole)


@contextmanager
def hooked(
    model: nn.Module, weights: list[str], hook: Callable[[str, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """The hook gets a layer's weight's name, its input and its output, and may replace that."""
    with ExitStack() as hooks:
        for name in weights:

            def call(_: nn.Module, args: Any, y: Tensor, name: str = name) -> Tensor | None:
                return hook(name, args[0], y)

            layer = model.get_submodule(name.rpartition(".")[0])
            hooks.enter_context(layer.register_forward_hook(call))
        yield
