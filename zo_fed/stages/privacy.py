"""The private step: Poisson sampling, clipping and Gaussian noise, from secret randomness.

The last bits of a floating-point Gaussian can betray the value that it was added to. So sums and
noise are integers, and the noise is an exact discrete Gaussian (Canonne, Kamath and Steinke, 2020,
arXiv:2004.00010).
"""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from secrets import randbelow
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zo_fed.errors import InputError, require
from zo_fed.zo.terms import Array

# An example's loss is released as one more coordinate: cut to this range, and then as large as this
# share of its slopes' bound. That adds 3% to their noise.
LARGEST_LOSS, _LOSS_SHARE = 5.0, 0.25
# One example's greatest effect on the sums, in steps of the integer grid.
_GRID = 2**30
# A continuous Gaussian, rounded at random by a discrete one of this variance, is a discrete
# Gaussian of both variances together, to a factor within 1e-800 of 1. Rounding costs no privacy, so
# with this much added, the accounting of the continuous Gaussian holds.
_ROUNDING_VARIANCE = 100
_LEAST_NOISE, _MOST_NOISE = 0.1, 1e6
# For a smaller delta, the rounding errors of the PLD accountant's Fourier transforms would count.
_LEAST_PLD_DELTA = 1e-10
# For a larger epsilon, its grid would not fit into memory.
_MOST_PLD_EPSILON = 1e6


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
        with np.errstate(over="ignore"):
            slopes = slopes / bound
            slopes = np.where(np.isfinite(slopes).all(axis=0), slopes, 0)
            slopes = slopes / np.maximum(np.linalg.norm(slopes, axis=0), 1)
        loss_unit = _LOSS_SHARE / LARGEST_LOSS
        values = np.vstack([slopes, np.nan_to_num(losses).clip(0, LARGEST_LOSS) * loss_unit])
        # The spare step absorbs the rounding above, and the cast rounds towards 0.
        scale = (_GRID - 1) / math.hypot(1, _LOSS_SHARE)
        sums = (values * scale).astype(np.int64).sum(axis=1).tolist()
        variance = math.ceil(Fraction(self.noise * _GRID) ** 2) + _ROUNDING_VARIANCE
        means = np.array([total + discrete_gaussian(variance) for total in sums]) / scale / expected
        return float(means[-1] / loss_unit), means[:-1] * bound


def discrete_gaussian(variance: int) -> int:
    """An integer k, with a chance in proportion to exp(-k^2 / (2 variance))."""
    width = math.isqrt(variance) + 1
    while True:
        # Propose k in proportion to exp(-|k| / width), and accept it by the ratio of the two laws.
        size, sign = randbelow(width), 2 * randbelow(2) - 1
        if not _with_chance_exp(size, width):
            continue
        while _with_chance_exp(1, 1):
            size += width
        if size == 0 and sign < 0:  # or 0 would come up twice as often
            continue
        if _with_chance_exp((size * width - variance) ** 2, 2 * variance * width**2):
            return sign * size


def _with_chance_exp(numerator: int, denominator: int) -> bool:
    """True with a chance of exactly exp(-numerator / denominator)."""
    while numerator > denominator:
        if not _with_chance_exp(1, 1):
            return False
        numerator -= denominator
    # For x up to 1, the chance that this count ends odd is the power series of exp(-x).
    count = 1
    while randbelow(denominator * count) < numerator:
        count += 1
    return count % 2 == 1


def epsilon(uses: Iterable[tuple[Mechanism, int]], delta: float) -> float:
    """Of each mechanism's steps together, for one example more or less."""
    return _Accountant().compose(_event(uses)).get_epsilon(delta)


@cache
def calibrated(rate: float, steps: int, budget: float, delta: float) -> Mechanism:
    """The least noise, to 0.1%, with which that many steps stay within the budget."""
    dp_accounting = require("dp_accounting", "privacy", "--dp-epsilon")

    def mechanism(log_noise: float) -> Mechanism:  # by the logarithm, for a relative tolerance
        return Mechanism(rate, math.exp(min(log_noise, math.log(_MOST_NOISE))))

    if epsilon([(Mechanism(rate, _LEAST_NOISE), steps)], delta) <= budget:
        return Mechanism(rate, _LEAST_NOISE)
    try:
        found = dp_accounting.calibrate_dp_mechanism(
            _Accountant,
            lambda log_noise: _event([(mechanism(log_noise), steps)]),
            budget,
            delta,
            dp_accounting.LowerEndpointAndGuess(math.log(_LEAST_NOISE), 0.0),
            tol=1e-3,
        )
    except dp_accounting.mechanism_calibration.NoBracketIntervalFoundError:
        raise InputError(
            f"no noise is enough for --dp-epsilon={budget:g} at --dp-delta={delta:g}"
        ) from None
    return mechanism(found)


def _event(uses: Iterable[tuple[Mechanism, int]]) -> Any:
    import dp_accounting  # takes a second

    events = []
    for mechanism, steps in uses:
        if steps:
            gaussian = dp_accounting.GaussianDpEvent(mechanism.noise)
            step = dp_accounting.PoissonSampledDpEvent(mechanism.rate, gaussian)
            events.append(dp_accounting.SelfComposedDpEvent(step, steps))
    return dp_accounting.ComposedDpEvent(events)


class _Accountant:
    """dp-accounting's PLD accountant, on a grid that is scaled by the Rényi accountant's answer.

    Both give upper bounds. On a fixed grid, the first takes gigabytes when the noise is small.
    """

    def __init__(self) -> None:
        import dp_accounting

        self.ledger = dp_accounting.NoOpDpEvent()

    def compose(self, event: Any) -> "_Accountant":
        self.ledger = event
        return self

    def get_epsilon(self, delta: float) -> float:
        from dp_accounting import pld, rdp

        # Whole orders have a closed form, which is quick.
        orders = [*range(2, 64), 64, 96, 128, 192, 256, 512, 1024]
        loose = float(rdp.RdpAccountant(orders).compose(self.ledger).get_epsilon(delta))
        if delta < _LEAST_PLD_DELTA or not 0 < loose < _MOST_PLD_EPSILON:
            return loose
        accountant = pld.PLDAccountant(value_discretization_interval=min(loose * 1e-4, 1))
        return min(loose, float(accountant.compose(self.ledger).get_epsilon(delta)))
