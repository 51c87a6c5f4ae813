"""Estimators: where to measure the loss, and how the losses give a slope for each direction."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from zo_fed.zo.addresses import Keys

Array = NDArray[np.float64]
# Each example's loss at w + lengths[i] z(keys[i]), as [keys, examples].
Losses = Callable[[Keys, Array], Array]
# Each example's loss at w, as [examples], and its slopes, as [directions, examples].
Estimator = Callable[[Losses, Keys, float], tuple[Array, Array]]


def forward(losses: Losses, keys: Keys, mu: float) -> tuple[Array, Array]:
    """(L(w + mu z) - L(w)) / mu. A probe of length 0 measures L(w)."""
    measured = losses(np.r_[keys[:1], keys], np.r_[0.0, np.full(len(keys), mu)])
    return measured[0], (measured[1:] - measured[0]) / mu


def central(losses: Losses, keys: Keys, mu: float) -> tuple[Array, Array]:
    """(L(w + mu z) - L(w - mu z)) / (2 mu). The probes' mean stands in for L(w)."""
    measured = losses(np.tile(keys, 2), np.repeat([mu, -mu], len(keys)))
    ahead, behind = np.split(measured, 2)
    return measured.mean(axis=0), (ahead - behind) / (2 * mu)


ESTIMATORS: dict[str, Estimator] = {"rge-forward": forward, "rge-central": central}
