"""The private step: Poisson sampling, clipping and Gaussian noise, from secret randomness."""

import logging
import os
import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zo_fed.errors import InputError
from zo_fed.zo.estimators import Array

# An example's loss is released as one more coordinate: cut to this range, and then as large as this
# share of its slopes' bound. That adds 3% to their noise.
LARGEST_LOSS, _LOSS_SHARE = 5.0, 0.25
_SECRET = random.SystemRandom()


@dataclass(frozen=True)
class Mechanism:
    rate: float  # each example's chance to be in a batch
    noise: float  # its deviation, over one example's greatest effect

    def sample(self, size: int) -> NDArray[np.intp]:
        draws = np.frombuffer(os.urandom(8 * size), np.uint64) >> np.uint64(11)
        return np.flatnonzero(draws < int(self.rate * 2**53))

    def release(
        self, losses: Array, slopes: Array, clip: float, expected: float
    ) -> tuple[float, Array]:
        """The mean loss and slopes, from `[examples]` and `[directions, examples]`.

        An example's slopes are scaled down until their root mean square is at most `clip`. The sums
        are divided by the `expected` batch size, because the true one is private too.
        """
        bound = clip * len(slopes) ** 0.5
        slopes = np.where(np.isfinite(slopes).all(axis=0), slopes, 0)
        slopes = slopes * (bound / np.maximum(np.linalg.norm(slopes, axis=0), bound))
        unit = _LOSS_SHARE * bound / LARGEST_LOSS
        sums = np.append(
            slopes.sum(axis=1), np.nan_to_num(losses).clip(0, LARGEST_LOSS).sum() * unit
        )
        deviation = self.noise * bound * (1 + _LOSS_SHARE**2) ** 0.5
        means = (sums + [_SECRET.normalvariate(0, deviation) for _ in sums]) / expected
        return float(means[-1] / unit), means[:-1]


def epsilon(uses: Iterable[tuple[Mechanism, int]], delta: float) -> float:
    """Of each mechanism's steps together, by Rényi accounting, for one example more or less."""
    import dp_accounting  # takes a second

    logging.getLogger("absl").setLevel(logging.ERROR)  # it reports each order that it leaves out
    accountant: Any = dp_accounting.rdp.RdpAccountant()
    for mechanism, steps in uses:
        if steps:
            gaussian = dp_accounting.GaussianDpEvent(mechanism.noise)
            accountant.compose(dp_accounting.PoissonSampledDpEvent(mechanism.rate, gaussian), steps)
    return float(accountant.get_epsilon(delta))


@cache
def calibrated(rate: float, steps: int, budget: float, delta: float) -> Mechanism:
    """The least noise, to 0.1%, with which that many steps stay within the budget."""
    low, high = 0.1, 1e6
    if epsilon([(Mechanism(rate, high), steps)], delta) > budget:
        raise InputError(f"no noise is enough for --dp-epsilon={budget:g} at --dp-delta={delta:g}")
    while high > 1.001 * low:
        middle = (low * high) ** 0.5
        within = epsilon([(Mechanism(rate, middle), steps)], delta) <= budget
        low, high = (low, middle) if within else (middle, high)
    return Mechanism(rate, high)
