"""What factored probes measure: each example's gradient in a layer, as two small factors.

A linear layer's gradient at a token is the outer product of two vectors. One is the layer's input,
which the forward pass has anyway. The other is the slope along its output, which a probe measures.
So probes along r output vectors give the slopes along all r * k directions of a `Grid`.

A *read* is a token whose logits the loss reads. A *margin* is the log of the odds against the right
answer, so that the cross-entropy is softplus(margin).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from zo_fed.zo.terms import Array


@dataclass(frozen=True)
class LayerFactors:
    # [reads, rows]: the slope of each read's margin along each output vector.
    slopes: Array
    # [reads, columns]: the layer's input there, along each input vector.
    inputs: Array
    # [columns, columns]: the sum of the outer products of those inputs at all tokens, read or not.
    input_squares: Array
    # [tokens]: the root mean square of the activations that the layer's output joins.
    sizes: Array


@dataclass(frozen=True)
class Factors:
    """An example here is whatever has a margin: a question, or one token of a text to generate."""

    layers: Sequence[LayerFactors]
    # [examples]
    margins: Array
    # [examples]: how many of the reads belong to each. Their slopes add up to its margin's.
    reads: Array
    # What measuring them cost, in plain forward passes of one example.
    passes: float = 0

    def jacobian(self, slopes: Array, inputs: Array) -> Array:
        """From one layer's factors to each example's slopes: `[examples, rows, columns]`."""
        if len(self.margins) == len(slopes):
            return slopes[:, :, None] * inputs[:, None, :]
        ends = np.cumsum(self.reads, dtype=int)[:-1]
        pairs = zip(np.split(slopes, ends), np.split(inputs, ends), strict=True)
        return np.array([own_slopes.T @ own_inputs for own_slopes, own_inputs in pairs])

    @property
    def is_finite(self) -> bool:
        arrays = (array for layer in self.layers for array in vars(layer).values())
        return all(np.isfinite(array).all() for array in (self.margins, *arrays))


def in_order(factors: Factors, order: NDArray[np.integer]) -> Factors:
    """With their reads, of which each is an example, in that order."""
    layers = [replace(f, slopes=f.slopes[order], inputs=f.inputs[order]) for f in factors.layers]
    return replace(factors, layers=layers, margins=factors.margins[order])


def joined(parts: Sequence[Factors]) -> Factors:
    """Those of a batch, from those of its parts."""
    layers = [
        LayerFactors(
            np.concatenate([part.slopes for part in layer]),
            np.concatenate([part.inputs for part in layer]),
            np.sum([part.input_squares for part in layer], axis=0),
            np.concatenate([part.sizes for part in layer]),
        )
        for layer in zip(*(part.layers for part in parts), strict=True)
    ]
    margins, reads = zip(*((part.margins, part.reads) for part in parts), strict=True)
    passes = sum(part.passes for part in parts)
    return Factors(layers, np.concatenate(margins), np.concatenate(reads), passes)
