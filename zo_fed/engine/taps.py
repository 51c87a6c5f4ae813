"""What factored probes keep of an unchanged pass, and what they add to a probed one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zo_fed.engine.kernels import linear
from zo_fed.engine.overlay import LayerVectors
from zo_fed.zo.factors import LayerFactors


class Recording:
    """It keeps whole activations only at the reads, and of other tokens a few numbers each."""

    def __init__(self, layers: Sequence[LayerVectors], reads: Tensor) -> None:
        self._layers, self._reads = layers, reads
        # Each token's input to a layer, along the input vectors: [tokens, columns].
        self.inputs: dict[LayerVectors, Tensor] = {}
        # By a block's number: the reads' hidden states before it.
        self.entering: dict[int, Tensor] = {}
        # By a block's number or a layer's name: the root mean square of each token's output.
        self.sizes: dict[int | str, Tensor] = {}

    def see_layer(self, name: str, x: Tensor, y: Tensor) -> None:
        for layer in self._layers:
            if layer.name == name:
                self.inputs[layer] = linear(x.reshape(-1, x.shape[-1]), layer.inputs)
                self.sizes[name] = root_mean_squares(y)

    def see_block(self, stage: int, before: Tensor, after: Tensor) -> None:
        self.entering[stage] = before[:, self._reads]
        self.entering[stage + 1] = after[:, self._reads]
        self.sizes[stage] = root_mean_squares(after)


@dataclass
class Nudge:
    """A vector for each copy of the batch, to add to one layer's output."""

    name: str
    vectors: Tensor  # [copies, out]
    lengths: Tensor  # [reads]: its factor at each
    # Until then the copies are alike, so only one is computed.
    applied: bool = False
    last_hidden: Tensor = field(init=False)  # what comes of it: [copies, reads, width]


def layer_factors(slopes: Tensor, inputs: Tensor, of_all: Tensor, sizes: Tensor) -> LayerFactors:
    """On the host, from the inputs at the reads and those at all tokens."""
    slopes, inputs, of_all, sizes = (v.cpu().double() for v in (slopes, inputs, of_all, sizes))
    return LayerFactors(*(part.numpy() for part in (slopes, inputs, of_all.T @ of_all, sizes)))


def root_mean_squares(x: Tensor) -> Tensor:
    sizes: Tensor = torch.linalg.vector_norm(x.float(), dim=-1).flatten() / x.shape[-1] ** 0.5
    return sizes
