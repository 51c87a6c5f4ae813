"""A family's directions as tensors. Unscaled, each has zero mean and the identity as covariance.

A direction depends on its key and on each tensor's name and shape, and on nothing else.
"""

import copy
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear

from zo_fed.errors import InputError
from zo_fed.zo.noise import Draw, Noise, Rows
from zo_fed.zo.tables import PERTURBATIONS
from zo_fed.zo.terms import DEEPEST, KEY, Array, DirectionKeys, Family

# a, b to a b^T
Product = Callable[[Tensor, Tensor], Tensor]
# Outer products in one matrix product: enough for full speed, in some tens of megabytes.
_COLLAPSED = 1024
# Entries of a tensor that `sums` gives at once.
MOST_SUMMED = 2**22


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The `[rows, width]` as which a tensor is read. A vector is one row."""
    width = shape[-1] if shape else 1
    return math.prod(shape) // width, width


class DirectionSpace:
    """One family's directions in some named tensors, times a factor for each tensor or entry.

    `transposed` names the matrices that are stored as `[in, out]`, which only grids care about.
    """

    def __init__(
        self,
        family: Family,
        shapes: Mapping[str, Sequence[int]],
        device: torch.device,
        factors: Mapping[str, float | Tensor] = {},
        transposed: Collection[str] = (),
    ) -> None:
        self.names, self._elsewhere = list(shapes), {device: self}
        self._on = partial(DirectionSpace, family, shapes, factors=factors, transposed=transposed)
        self._rank, self._transposed = family.rank, np.isin(self.names, list(transposed))
        self._by_depth = np.array([self.names.index(n) for n in sorted(shapes, key=_by_numbers)])
        perturbation = PERTURBATIONS[family.perturbation]
        # A matrix's direction is then a sum of outer products u v^T, over the root of their number.
        self.factored = frozenset(n for n in shapes if perturbation.low_rank and len(shapes[n]) > 1)
        # A diagonal one, or a mask: a factor for each entry of a dense direction.
        self.preconditioner = {
            name: factor.to(device).view(as_matrix(shapes[name]))
            for name, factor in factors.items()
            if isinstance(factor, Tensor)
        }
        self.check_dense(self.preconditioner)
        matrices: dict[str, tuple[int, int]] = {}
        parts: dict[str, tuple[int, float, bool]] = {}  # its tensor's number, scale, and if it is v
        for number, (name, shape) in enumerate(shapes.items()):
            rows, width = as_matrix(shape)
            scale = 1.0 if name in self.preconditioner else float(factors.get(name, 1))
            if name in self.factored:
                matrices |= {f"{name}/u": (rows, family.rank), f"{name}/v": (width, family.rank)}
                parts[f"{name}/u"] = number, scale / family.rank**0.5, False
                parts[f"{name}/v"] = number, 1.0, True
            else:
                matrices[name], parts[name] = (rows, width), (number, scale, False)
        self.noise = Noise(perturbation.table(), matrices, device)
        by_block = [parts[name] for name, blocks in self.noise.blocks.items() for _ in blocks]
        self._tensor, self._scale, self._is_right = map(np.array, zip(*by_block, strict=True))

    def check_dense(self, names: Mapping[str, object] | Sequence[str]) -> None:
        if self.factored.intersection(names):
            raise InputError("a mask or a preconditioner needs a --perturbation of full rank")

    def on(self, device: torch.device) -> "DirectionSpace":
        if device not in self._elsewhere:
            self._elsewhere[device] = self._on(device)
        return self._elsewhere[device]

    def within(self, name: str) -> "DirectionSpace":
        """The same directions, to be read in one tensor alone. Many of them take less memory so."""
        part, own = copy.copy(self), self._tensor == self.names.index(name)
        part.noise = self.noise.part(
            [f"{name}/u", f"{name}/v"] if name in self.factored else [name]
        )
        part._elsewhere = {self.noise.table.device: part}
        part._tensor, part._scale, part._is_right = (
            values[own] for values in (self._tensor, self._scale, self._is_right)
        )
        return part

    def terms(self, keys: DirectionKeys, coefficients: Array) -> "DrawnTerms":
        if not len(keys):
            keys, coefficients = np.zeros(1, KEY), np.zeros(1)
        keys = self._placed(keys)
        key, right, tensor = (keys[field][:, None] for field in ("key", "right", "tensor"))
        scaled = np.where((tensor < 0) | (tensor == self._tensor), coefficients[:, None], 0)
        per_block = np.where(self._is_right, 1.0, scaled * self._scale)
        draw = self.noise.draw(np.where(self._is_right, right, key), per_block)
        return DrawnTerms(frozenset(self.names), self.factored, draw, self.preconditioner)

    def terms_by_tensor(
        self, keys: DirectionKeys, coefficients: Array, devices: Mapping[str, torch.device]
    ) -> Callable[[str], "Summable"]:
        """From a tensor's name to those of the terms that reach it, on its own device."""
        spaces = {device: self.on(device) for device in set(devices.values())}
        in_grids, keys = keys["depth"].all(), self._placed(keys)
        if (keys["tensor"] < 0).all():
            drawn = {device: space.terms(keys, coefficients) for device, space in spaces.items()}
            return lambda name: drawn[devices[name]]

        def reaching(name: str) -> Summable:
            own = np.isin(keys["tensor"], (-1, self.names.index(name)))
            space = spaces[devices[name]]
            if in_grids and own.any():
                return space._sum_of_grids(name, keys[own], coefficients[own])
            return space.terms(keys[own], coefficients[own])

        return reaching

    def grid_vectors(self, keys: DirectionKeys) -> tuple[str, Tensor, Tensor]:
        """From a grid's keys `[rows, columns]` to its matrix's name, its output vectors
        `[rows, out]` and its input vectors `[columns, in]`."""
        number = self._placed(keys[0])["tensor"][0]
        name, output = self.names[number], int(self._transposed[number])
        outputs, inputs = (self._vectors(name, own) for own in (keys[:, 0], keys[0]))
        return name, outputs[output], inputs[1 - output]

    def _placed(self, keys: DirectionKeys) -> DirectionKeys:
        """With the directions of grids as ordinary ones, each in its own tensor."""
        if not (in_grid := keys["depth"] > 0).any():
            return keys
        placed = keys.copy()
        numbers = self._by_depth[(keys["depth"][in_grid] - 1) * len(self.names) // DEEPEST]
        if self._rank != 1 or not self.factored >= {self.names[n] for n in np.unique(numbers)}:
            raise InputError("a grid needs a family of rank 1 whose tensors are all matrices")
        placed["tensor"][in_grid], placed["depth"] = numbers, 0
        swapped = in_grid & self._transposed[placed["tensor"]]
        placed["key"][swapped], placed["right"][swapped] = (
            keys[field][swapped] for field in ("right", "key")
        )
        return placed

    def _vectors(self, name: str, keys: DirectionKeys) -> list[Tensor]:
        """Of directions of rank 1: u as `[keys, rows]` and v as `[keys, width]`."""
        return [factor[..., 0] for factor in self.terms(keys, np.ones(len(keys))).factors(name)]

    def _sum_of_grids(self, name: str, keys: DirectionKeys, coefficients: Array) -> "LowRankSum":
        """Each distinct vector is drawn once."""
        order = np.argsort(keys["key"], kind="stable")
        keys, coefficients = keys[order], coefficients[order]
        _, row_starts = np.unique(keys["key"], return_index=True)
        _, first_uses, columns = np.unique(keys["right"], return_index=True, return_inverse=True)
        u, v = self._vectors(name, keys[row_starts])[0], self._vectors(name, keys[first_uses])[1]
        indices, offsets, weights = (
            torch.from_numpy(values).to(v.device)
            for values in (columns, row_starts, coefficients.astype(np.float32))
        )
        mixed = embedding_bag(indices, v, offsets, mode="sum", per_sample_weights=weights)
        return LowRankSum(u.T.contiguous(), mixed.T.contiguous())


def _by_numbers(name: str) -> str:
    """A key that sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _row_blocks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, MOST_SUMMED // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@dataclass(frozen=True)
class LowRankSum:
    """The matrix u v^T."""

    u: Tensor
    v: Tensor

    def sums(self, name: str, product: Product = linear) -> Iterator[tuple[slice, Tensor]]:
        for rows in _row_blocks(len(self.u), len(self.v)):
            yield rows, product(self.u[rows], self.v)


@dataclass(frozen=True)
class DrawnTerms:
    """Some directions, each times its coefficient. Tensors are seen as `as_matrix` gives them."""

    names: frozenset[str]
    factored: frozenset[str]
    draw: Draw
    preconditioner: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(self.draw.offsets)

    def factors(self, name: str, rows: Rows = None) -> tuple[Tensor, Tensor]:
        """u as `[terms, rows, rank]` and v as `[terms, width, rank]`, of a factored matrix."""
        return self.draw.each(f"{name}/u", rows), self.draw.each(f"{name}/v")

    def each(self, name: str, rows: Rows = None) -> Tensor:
        """Each term's part in a tensor, or in some of its rows: `[terms, rows, width]`."""
        if name not in self.factored:
            return self._preconditioned(name, rows, self.draw.each(name, rows))
        u, v = self.factors(name, rows)
        return u @ v.mT

    def added(self, name: str, index: int, base: Tensor, buffer: Tensor) -> Tensor:
        """`base` plus one dense term, formed in `buffer`."""
        return self.draw.added(name, index, base, buffer, self.preconditioner.get(name))

    def dots(self, name: str, tensor: Tensor) -> Array:
        """Each term's dot product with a tensor of that name's shape."""
        matrix = tensor.view(as_matrix(tensor.shape))
        if name in self.factored:
            u, v = self.factors(name)
            dots = torch.einsum("tor,oi,tir->t", u, matrix, v)
        else:
            diagonal = self.preconditioner.get(name)
            dots = self.draw.dots(name, matrix if diagonal is None else matrix * diagonal)
        return dots.cpu().double().numpy()

    def sum_of_rows(self, name: str, rows: Tensor) -> Tensor:
        """The sum of all terms in some rows: `[rows, width]`."""
        return reduce(Tensor.add_, (few.each(name, rows).sum(0) for few in self._split(8)))

    def sums(self, name: str, product: Product = linear) -> Iterator[tuple[slice, Tensor]]:
        """The sum of all terms, a few megabytes at a time, as (rows, `[rows, width]`)."""
        if name not in self.factored:
            for rows, values in self.draw.sums(name):
                yield rows, self._preconditioned(name, rows, values)
            return
        u, v = (self.draw.noise.blocks[f"{name}/{factor}"] for factor in "uv")
        parts = self._split(max(1, _COLLAPSED // u.width))
        for rows in _row_blocks(u.rows, v.rows):
            yield rows, reduce(Tensor.add_, (few._collapse(name, rows, product) for few in parts))

    def _preconditioned(self, name: str, rows: Rows, values: Tensor) -> Tensor:
        if (diagonal := self.preconditioner.get(name)) is None:
            return values
        return values.mul_(diagonal if rows is None else diagonal[rows])

    def _collapse(self, name: str, rows: slice, product: Product) -> Tensor:
        """Side by side, the factors of many terms make one matrix product."""
        u, v = (factor.transpose(0, 1).flatten(1) for factor in self.factors(name, rows))
        return product(u.contiguous(), v.contiguous())

    def _split(self, size: int) -> list["DrawnTerms"]:
        """A few terms at a time, so that memory does not grow with their number."""
        parts = zip(self.draw.offsets.split(size), self.draw.factors.split(size), strict=True)
        return [replace(self, draw=Draw(self.draw.noise, *part)) for part in parts]


Summable = DrawnTerms | LowRankSum
