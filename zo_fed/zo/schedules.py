"""What the spec alone says of a round: its clients, its directions and its share of the rate."""

import math
from collections.abc import Callable

from zo_fed.config.options import Spec
from zo_fed.zo.addresses import choose
from zo_fed.zo.methods import METHODS

# From the share of the rounds after the warm-up that have passed.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda passed: 1.0,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
}


def sampled(spec: Spec, round: int) -> list[int]:
    return choose(spec.num_sample_clients, spec.num_clients, spec.seed, "clients", round)


def directions(spec: Spec, round: int) -> int:
    growth = spec.most_directions - spec.num_pert
    return spec.num_pert + growth * (round - 1) // max(1, spec.iterations - 1)


def rate_share(spec: Spec, round: int) -> float:
    warm, own = spec.warmup_iterations, METHODS[spec.method].schedule(round)
    if round <= warm:
        return own * round / warm
    return own * _DECAYS[spec.lr_schedule]((round - 1 - warm) / (spec.iterations - warm))
