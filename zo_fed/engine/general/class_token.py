"""Factored probes of a vision transformer, which run only the token that its head reads.

One pass keeps the keys and values of the patches. A layer's probes then stand side by side as the
tokens of one short sequence, in which each attends to itself and to those patches.
"""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from zo_fed.engine.architectures import blocks_of, is_output_product, stages_of
from zo_fed.engine.general.factored import hooked, margins_of
from zo_fed.engine.general.passes import Passes
from zo_fed.engine.overlay import LayerProbes, LayerVectors, Overlay
from zo_fed.engine.taps import Recording, layer_factors, root_mean_squares
from zo_fed.zo.factors import Factors

# Their blocks mix tokens by attention alone, and their head reads the normalised first token.
ARCHITECTURES = ("vit", "deit")


class _Attention(TorchFunctionMode):
    """At first it records each block's attention. With `stage` set, it is that of the probes."""

    def __init__(self) -> None:
        super().__init__()
        self.patches: list[tuple[Tensor, Tensor]] = []
        self.stage: int | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is scaled_dot_product_attention:
            query, key, value = args[:3]
            if self.stage is not None:
                keys, values = self.patches[self.stage]
                scores = torch.cat([(query * key).sum(-1, keepdim=True), query @ keys.mT], -1)
                shares = (scores * query.shape[-1] ** -0.5).softmax(-1)
                return shares[..., :1] * value + shares[..., 1:] @ values
            self.patches.append((key[:, :, 1:], value[:, :, 1:]))
        return function(*args, **kwargs or {})


class ClassTokenProber:
    def __init__(
        self, passes: Passes, pixels: Tensor, targets: Tensor, probes: LayerProbes
    ) -> None:
        self._passes, self._pixels, self._targets, self._probes = passes, pixels, targets, probes
        self._attention, self._overlay = _Attention(), Overlay(probes.weights)
        self._recording = Recording(probes.layers, torch.zeros(0))
        self._entering: list[Tensor] = []  # the class token before each block, and after the last
        self._stream_sizes: dict[str, Tensor] = {}  # for the layers that add to the hidden states
        self._stages: dict[nn.Module, int] = {}
        self._spent = 1.0

    def measure(self) -> Factors:
        shell, factors = self._passes.shell, []
        margins = shell.run(self._record, self._overlay)
        for layer in self._probes.layers:
            inputs, sizes = self._recording.inputs[layer], self._recording.sizes[layer.name]
            sizes = self._stream_sizes.get(layer.name, sizes)
            reads = slice(None, None, len(inputs) // len(margins))
            slopes = margins.new_zeros(len(margins), 0)
            if len(layer.outputs):
                length = self._probes.mu * (sizes[reads].median().item() or 1)
                probed = shell.run(
                    lambda model: self._probe(model, layer, length),  # noqa: B023
                    self._overlay,
                    self._passes.hardware.in_float32(),
                )
                slopes = (probed[:, 1:] - probed[:, :1]) / length
            factors.append(layer_factors(slopes, inputs[reads], inputs, sizes))
        count = len(margins)
        return Factors(factors, margins.cpu().double().numpy(), np.ones(count), count * self._spent)

    def _record(self, model: Any) -> Tensor:
        def see_block(block: nn.Module, args: tuple[Tensor], after: Tensor) -> None:
            for name in names:
                path = name.rpartition(".")[0]
                if is_output_product(path) and model.get_submodule(path) in block.modules():
                    self._stream_sizes[name] = root_mean_squares(after)
            self._entering[-1:] = args[0][:, :1].clone(), after[:, :1].clone()

        names = list({layer.name for layer in self._probes.layers})
        self._stages = stages_of(model)
        with ExitStack() as stack, hooked(model, names, self._recording.see_layer), self._attention:
            for block in blocks_of(model):
                stack.enter_context(block.register_forward_hook(see_block))
            return margins_of(model(self._pixels).logits, self._targets)

    def _probe(self, model: Any, layer: LayerVectors, length: float) -> Tensor:
        """Margins as `[examples, 1 + probes]`, of which the first is without a probe."""
        steps, blocks = pad(length * layer.outputs, (0, 0, 1, 0)), blocks_of(model)
        first = self._stages[model.get_submodule(layer.name.rpartition(".")[0])]
        hidden = self._entering[first].expand(-1, len(steps), -1)
        with hooked(model, [layer.name], lambda _, x, y: y + steps), self._attention:
            for stage in range(first, len(blocks)):
                self._attention.stage = stage
                hidden = blocks[stage](hidden)
            logits = model.classifier(model.base_model.layernorm(hidden))
        tokens = self._attention.patches[0][0].shape[2] + 1
        self._spent += len(steps) / tokens * (1 - first / len(blocks))
        targets = self._targets.repeat_interleave(len(steps))
        return margins_of(logits.flatten(0, 1), targets).view(-1, len(steps))
