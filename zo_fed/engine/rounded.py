"""Train matrices at two bytes an entry, and lose no update.

The exact weights are the checkpoint plus all terms so far, so they need not be held. The device has
them in half precision. A step is added with stochastic rounding, which is right on average however
small the step is. Before that rounding's noise has grown, each matrix is formed anew from the
checkpoint and the terms, by FFTs whose cost does not grow with their number.
"""

from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from zo_fed.engine.kernels import linear
from zo_fed.engine.memory import release_pages
from zo_fed.errors import InputError
from zo_fed.zo.addresses import keys, uniform
from zo_fed.zo.directions import MOST_SUMMED, DirectionSpace
from zo_fed.zo.terms import Array, DirectionKeys
from zo_fed.zo.update import Combination

# Writes from one rebuild of a matrix to the next. Its error then stays within a few roundings.
REBUILT_EVERY = 32
# A write with this many terms costs as much as a rebuild.
_AS_COSTLY = 128
_OFFSETS = 2**16
_EXPONENT_BITS = 0x7F800000


class RoundedMatrices:
    def __init__(self, checkpoint: Mapping[str, Tensor]) -> None:
        self._checkpoint, self._writes = checkpoint, 0
        self._turns = {name: number for number, name in enumerate(checkpoint)}
        # The exact weights: the checkpoint's times this, plus these terms.
        self._share = 1.0
        self._terms: dict[DirectionSpace, tuple[DirectionKeys, Array]] = {}

    def record(self, change: Combination, space: DirectionSpace) -> None:
        """Then `rebuild` or `step` each matrix of that space."""
        self._writes += 1
        kept = 1 + change.of_weights
        self._share *= kept
        if self._terms.keys() - {space}:
            raise InputError("the run changes its kind of directions, which needs float32 weights")
        old_keys, old = self._terms.get(space, (change.keys[:0], np.zeros(0)))
        self._terms[space] = np.r_[old_keys, change.keys], np.r_[kept * old, change.coefficients]

    def is_due(self, name: str, change: Combination) -> bool:
        its_turn = (self._writes + self._turns[name]) % REBUILT_EVERY == 0
        return its_turn or len(change.keys) >= _AS_COSTLY

    def rebuild(self, name: str, weight: Tensor, space: DirectionSpace) -> None:
        base, own = self._checkpoint[name], space.on(weight.device).within(name)
        terms = own.terms_by_tensor(*self._terms[space], {name: weight.device})(name)
        for rows, values in terms.sums(name, linear):
            weight[rows] = values.add_(base[rows].to(weight.device), alpha=self._share)
        release_pages(base)

    def step(self, name: str, weight: Tensor, change: Iterator[tuple[slice, Tensor]]) -> None:
        limits = torch.finfo(weight.dtype)
        for rows, values in change:
            values.add_(weight[rows])
            gaps = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
            start = int(keys(1, "dither", name, rows.start, self._writes)[0] % _OFFSETS)
            dither = _dither(weight.device)[start : start + values.numel()].view_as(values)
            weight[rows] = values.addcmul_(gaps.clamp_(min=limits.tiny), dither, value=limits.eps)


@cache
def _dither(device: torch.device) -> Tensor:
    """Even between -1/2 and 1/2."""
    return torch.from_numpy(uniform(MOST_SUMMED + _OFFSETS, "dither") / 2).to(device)
