"""The weights as one pass sees them: moved by local steps, then probed. Nothing is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zo_fed.engine.weights import Weights
from zo_fed.zo.directions import DirectionSpace, DrawnTerms
from zo_fed.zo.terms import Array, DirectionKeys
from zo_fed.zo.update import Combination


@dataclass(frozen=True)
class Overlay:
    weights: Weights
    # The local steps taken so far in this round, and their directions.
    moved: tuple[Combination, DrawnTerms] | None = None
    # One term for each copy of the batch in the pass.
    probes: DrawnTerms | None = None

    def probing(self, name: str | None) -> DrawnTerms | None:
        """The probes, if they reach this tensor."""
        return self.probes if self.probes is not None and name in self.probes.names else None

    def moves(self, name: str) -> bool:
        return self.moved is not None and name in self.moved[1].names

    def base(self, name: str, rows: Tensor | None = None) -> Tensor:
        """A tensor, or some of its rows, after the local steps: `[rows, width]`."""
        weight = self.weights.read(name, rows)
        if self.moved is None or not self.moves(name):
            return weight
        change, terms = self.moved
        if rows is not None:
            values = self.weights.add_state(name, change, rows, terms.sum_of_rows(name, rows))
            return values.add_(weight)
        moved = torch.empty_like(weight, dtype=torch.float32)
        for block, values in self.weights.combine(name, change, terms):
            torch.add(weight[block], values, out=moved[block])
        return moved

    def copies(self, name: str, rows: Tensor | None = None) -> Tensor:
        """The same under each probe, in float32: `[probes or 1, rows, width]`."""
        base = self.base(name, rows)
        if (probes := self.probing(name)) is None:
            return base.float()[None]
        if self.weights.hardware.fused and name not in {*probes.factored, *probes.preconditioner}:
            from zo_fed.engine import fused

            return fused.probed_rows(base, rows, probes, name)
        return probes.each(name, rows).add_(base)


@dataclass(frozen=True)
class Probes:
    """The points w + `moved` + `lengths[i]` z(`keys[i]`)."""

    space: DirectionSpace
    keys: DirectionKeys
    lengths: Array
    moved: Combination | None = None
    # In place of the replica's own w.
    scratch: Weights | None = None

    def start(self, weights: Weights) -> Overlay:
        """At w + `moved`."""
        weights = self.scratch or weights
        if (change := self.moved) is None:
            return Overlay(weights)
        return Overlay(weights, (change, self.space.terms(change.keys, change.coefficients)))

    def each(self, weights: Weights) -> list[Overlay]:
        start = self.start(weights)
        return [self.onto(start, [number]) for number in range(len(self.keys))]

    def onto(self, start: Overlay, part: slice | list[int]) -> Overlay:
        """At some of the points, from that start."""
        return replace(start, probes=self.space.terms(self.keys[part], self.lengths[part]))


@dataclass(frozen=True, eq=False)
class LayerVectors:
    """A grid's vectors, in the linear layer whose weight has this name."""

    name: str
    outputs: Tensor  # [rows, out]; with no rows, only the layer's inputs are measured
    inputs: Tensor  # [columns, in]


@dataclass(frozen=True)
class LayerProbes:
    """Each adds an output vector to its layer's output, scaled to `mu` of the activations' size."""

    weights: Weights
    layers: Sequence[LayerVectors]
    mu: float
    # Seeds the choice of tokens, where there are too many to probe.
    address: tuple[int | str, ...] = ()
