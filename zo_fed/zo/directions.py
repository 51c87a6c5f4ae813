"""Families of directions. In each, a direction has zero mean and the identity as its covariance.

A direction depends on its key and on each tensor's name and shape, and on nothing else.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear

from zo_fed.zo import tables
from zo_fed.zo.addresses import Keys
from zo_fed.zo.noise import Draw, Noise, Rows

# a, b to a b^T
Product = Callable[[Tensor, Tensor], Tensor]
# Outer products in one matrix product: enough for full speed, in some tens of megabytes.
_COLLAPSED = 1024


@dataclass(frozen=True)
class Family:
    table: Callable[[], NDArray[np.float32]]
    # A matrix's direction is a sum of outer products u v^T, over the root of their number.
    factored: bool = False


FAMILIES = {
    "gaussian": Family(tables.gaussian),
    "rademacher": Family(tables.signs),
    "lowrank": Family(tables.signs, factored=True),
}


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The `[rows, width]` as which a tensor is read. A vector is one row."""
    width = shape[-1] if shape else 1
    return math.prod(shape) // width, width


class Directions:
    """One family's directions in the space of some named tensors, each tensor times its scale."""

    def __init__(
        self,
        family: str,
        rank: int,
        shapes: Mapping[str, Sequence[int]],
        device: torch.device,
        scales: Mapping[str, float] | None = None,
    ) -> None:
        self.names = frozenset(shapes)
        # Factors for each entry of a dense direction, in the tensors that a method has put here.
        self.stretches: dict[str, Tensor] = {}
        self.factored = frozenset(
            name for name, shape in shapes.items() if FAMILIES[family].factored and len(shape) > 1
        )
        matrices: dict[str, tuple[int, int]] = {}
        sizes: dict[str, float] = {}  # of the matrices that take the coefficient; v does not
        for name, shape in shapes.items():
            (rows, width), scale = as_matrix(shape), (scales or {}).get(name, 1.0)
            if name in self.factored:
                matrices |= {f"{name}/u": (rows, rank), f"{name}/v": (width, rank)}
                sizes[f"{name}/u"] = scale / rank**0.5
            else:
                matrices[name], sizes[name] = (rows, width), scale
        self.noise = Noise(FAMILIES[family].table(), matrices, device)
        owners = [name for name, blocks in self.noise.blocks.items() for _ in blocks]
        self._takes_coefficient = np.array([name in sizes for name in owners])
        self._scale = np.array([sizes.get(name, 1.0) for name in owners])

    def terms(self, keys: Keys, coefficients: NDArray[np.floating]) -> "Terms":
        per_block = np.where(self._takes_coefficient, coefficients[:, None] * self._scale, 1.0)
        return Terms(self.names, self.factored, self.noise.draw(keys, per_block), self.stretches)


@dataclass(frozen=True)
class Terms:
    """Some directions, each times its coefficient. Tensors are seen as `as_matrix` gives them."""

    names: frozenset[str]
    factored: frozenset[str]
    draw: Draw
    stretches: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(self.draw.offsets)

    def factors(self, name: str, rows: Rows = None) -> tuple[Tensor, Tensor]:
        """u as `[terms, rows, rank]` and v as `[terms, width, rank]`, of a factored matrix."""
        return self.draw.each(f"{name}/u", rows), self.draw.each(f"{name}/v")

    def each(self, name: str, rows: Rows = None) -> Tensor:
        """Each term's part in a tensor, or in some of its rows: `[terms, rows, width]`."""
        if name not in self.factored:
            return self._stretched(name, rows, self.draw.each(name, rows))
        u, v = self.factors(name, rows)
        return u @ v.mT

    def added(self, name: str, index: int, base: Tensor, buffer: Tensor) -> Tensor:
        """`base` plus one dense term, formed in `buffer`."""
        return self.draw.added(name, index, base, buffer, self.stretches.get(name))

    def sum_of_rows(self, name: str, rows: Tensor) -> Tensor:
        """The sum of all terms in some rows: `[rows, width]`."""
        return reduce(Tensor.add_, (few.each(name, rows).sum(0) for few in self._split(8)))

    def sums(self, name: str, product: Product = linear) -> Iterator[tuple[slice, Tensor]]:
        """The sum of all terms, a few megabytes at a time, as (rows, `[rows, width]`)."""
        if name not in self.factored:
            for rows, values in self.draw.sums(name):
                yield rows, self._stretched(name, rows, values)
            return
        u, v = (self.draw.noise.blocks[f"{name}/{factor}"] for factor in "uv")
        parts, step = self._split(max(1, _COLLAPSED // u.width)), max(1, 2**22 // v.rows)
        for start in range(0, u.rows, step):
            rows = slice(start, min(start + step, u.rows))
            yield rows, reduce(Tensor.add_, (few._collapse(name, rows, product) for few in parts))

    def _stretched(self, name: str, rows: Rows, values: Tensor) -> Tensor:
        if (stretch := self.stretches.get(name)) is None:
            return values
        return values.mul_(stretch if rows is None else stretch[rows])

    def _collapse(self, name: str, rows: slice, product: Product) -> Tensor:
        """Side by side, the factors of many terms make one matrix product."""
        u, v = (factor.transpose(0, 1).flatten(1) for factor in self.factors(name, rows))
        return product(u.contiguous(), v.contiguous())

    def _split(self, size: int) -> list["Terms"]:
        """A few terms at a time, so that memory does not grow with their number."""
        parts = zip(self.draw.offsets.split(size), self.draw.factors.split(size), strict=True)
        return [replace(self, draw=Draw(self.draw.noise, *part)) for part in parts]
