"""A learning rate from one batch's slopes, for a run without --lr. docs/method.md has figures."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zo_fed.zo.options import RunOptions
from zo_fed.zo.terms import Array, Directions

if TYPE_CHECKING:
    from zo_fed.participant.client import Client

# With a few clients, this many each measure the curvature to about a quarter.
DIRECTIONS = 16
# Fitted once, to the best rate of a sweep on SST-2.
_SHARE_OF_STABLE_RATE = 0.02
# Of one weight in one step. The curvature says nothing of the loss further off than a probe went.
# LoRA usually hits this cap: its B matrix starts at zero, so its first curvature is tiny.
_LONGEST_STEP = 1e-3
# A run of this many examples outlearns its noise even on WSC, whose gradient is almost all noise.
_LONG_RUN_EXAMPLES = 32_000
# Of a step of backpropagation, over all trained weights.
_LONGEST_GRADIENT_STEP = 0.1


class Calibration(NamedTuple):
    # The mean squared slope of single examples. It estimates the trace of the empirical Fisher
    # matrix, which stands in for the Hessian's and, unlike a second difference, is never negative.
    curvature: float
    # The part of that which the examples have in common.
    signal: float


def measure(client: Client, run: RunOptions) -> list[Array]:
    # A second attempt has other directions, as secure aggregation never sums a report twice.
    address = f"calibration/{client.id}" + (f"/{client.plan.phase}" if client.plan.phase else "")
    if run.train_batch_size == 1 and run.local_update_steps >= DIRECTIONS:
        # Examples differ in their curvature by orders of magnitude, so each direction gets its own.
        squares = []
        for index in range(DIRECTIONS):
            squares.append(client.probe(Directions(address, [index]))[1] ** 2)
            client.step()
        return [np.array([np.mean(squares), 0])]
    losses, slopes = client.probe(Directions(address, DIRECTIONS))
    curvature = np.mean(slopes**2)
    # Independent examples would leave their mean slope a square of curvature / examples.
    signal = np.mean(slopes.mean(axis=1) ** 2) - curvature / len(losses)
    return [np.array([curvature, signal])]


def sgd_rate(measured: Calibration, run: RunOptions, directions: int) -> float:
    """A step along P random directions is stable below about P over the Hessian's trace."""
    rate = _SHARE_OF_STABLE_RATE * directions / measured.curvature
    rate *= _share_worth_its_noise(measured, run)
    return min(rate, _LONGEST_STEP / entry_size(measured, run, directions))


def gradient_rate(measured: Calibration) -> float:
    """For backpropagation, which is stable below 2 over the Hessian's trace.

    That is also an example's squared gradient norm, by which the step's length is capped.
    """
    return min(1 / measured.curvature, _LONGEST_GRADIENT_STEP / math.sqrt(measured.curvature))


def entry_size(measured: Calibration, run: RunOptions, directions: int) -> float:
    """Of one entry of the gradient estimate, were the examples' slopes independent."""
    return math.sqrt(measured.curvature / (_examples(run) * directions))


def _share_worth_its_noise(measured: Calibration, run: RunOptions) -> float:
    """A step's noise keeps the loss above its minimum, by an amount that grows with the rate.

    The best step is shorter by the signal's share of a batch's squared slope. But one batch cannot
    show a weak signal, whose gain adds up over the rounds while the noise's cost does not. So a
    long run keeps the whole rate.
    """
    signal, noise = max(measured.signal, 0), measured.curvature / _examples(run)
    length = _examples(run) * run.local_update_steps * run.iterations / _LONG_RUN_EXAMPLES
    return min(1, max(signal / (signal + noise), math.sqrt(length)))


def _examples(run: RunOptions) -> int:
    return run.train_batch_size * run.num_sample_clients
