"""The options that every method has, and sections from which a method composes its own."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

from zo_fed.config.section import Clash, Section, Values, option
from zo_fed.errors import InputError
from zo_fed.zo.estimators import DEFAULT_ESTIMATOR
from zo_fed.zo.options import NO_LIMIT, RunOptions
from zo_fed.zo.tables import PERTURBATIONS

_ADAM = ["--optimizer=adam"]
BUDGETS = ("time_budget", "pass_budget")


def rounds_for_budgets(given: Values) -> dict[str, int]:
    """The default of --iterations that a given budget brings."""
    return {"iterations": NO_LIMIT} if any(given.get(name) for name in BUDGETS) else {}


class TrainingOptions(RunOptions):
    """The learning rate and budgets"""

    lr: float | None = option(
        None, "The learning rate. By default it is calibrated before the first round.", ge=0
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = option(
        "constant",
        "How the learning rate falls after the warm-up. Image tasks use linear by default.",
    )
    warmup_iterations: int = option(
        0, "The number of rounds over which the learning rate rises to its full value.", ge=0
    )
    time_budget: float | None = option(
        None, "Stop after this many seconds of training. Loading and evaluation do not count.", gt=0
    )
    pass_budget: int | None = option(
        None,
        "Stop when the clients have together used this many forward passes of single examples.",
        ge=1,
    )

    def rate_share(self, round: int, spent: float = 0) -> float:
        """The share of the learning rate for a round, with that share of a budget spent."""
        if round <= self.warmup_iterations:
            return round / self.warmup_iterations
        passed = (round - 1 - self.warmup_iterations) / (self.iterations - self.warmup_iterations)
        passed = max(passed, spent)
        shares = {"linear": 1 - passed, "cosine": (1 + math.cos(math.pi * passed)) / 2}
        return shares.get(self.lr_schedule, 1.0)


class DirectionOptions(Section):
    """Directions"""

    num_pert: int = option(
        5,
        "The number of random directions in a step; with fast, of probes in each layer. Image "
        "tasks use 50 by default.",
        ge=1,
    )
    perturbation: str = option("gaussian", "The distribution from which directions are drawn.")
    rank: int = option(1, "The rank of a low-rank direction in each weight matrix.", ge=1, le=256)

    def check(self) -> None:
        if self.rank > 1 and not PERTURBATIONS[self.perturbation].low_rank:
            raise InputError(f"--rank={self.rank} needs --perturbation=lowrank")


class ProbeOptions(DirectionOptions):
    """Probes"""

    grad_estimate_method: str = option(
        DEFAULT_ESTIMATOR,
        "Whether a slope is measured by a forward difference (one pass for each direction) or a "
        "central difference (two passes).",
    )
    # A shorter probe is lost in the rounding of float32 weights and losses.
    mu: float = option(
        1e-3, "How far the weights are moved along a direction to measure its slope.", ge=1e-6
    )


class ServerOptions(Section):
    """Methods that backpropagate"""

    server_lr: float | None = option(
        None,
        "The master's learning rate. The default is 1 for fedavg, and depends on the model's size "
        "for the adaptive methods.",
        gt=0,
    )


class SgdOptions(Section):
    """The optimiser"""

    momentum: float = option(0.0, "The momentum, as in torch.optim.SGD.", ge=0, lt=1)
    weight_decay: float = option(0.0, "The weight decay, as in torch.optim.SGD.", ge=0, le=1e6)


class OptimizerOptions(SgdOptions):
    """The optimiser"""

    optimizer: Literal["sgd", "adam"] = option("sgd", "The update rule, as in torch.optim.")
    beta1: float = option(
        0.9, "The decay of the running mean of the updates, as in Adam.", needs=_ADAM, ge=0, lt=1
    )
    beta2: float = option(
        0.999,
        "The decay of the running mean of their squares, as in Adam.",
        needs=_ADAM,
        ge=0,
        lt=1,
    )

    clashes: ClassVar[Sequence[Clash]] = (
        ("--optimizer=adam", "--momentum", "Adam's momentum is --beta1"),
        (
            "--optimizer=adam",
            "--local-update-steps",
            "local steps would need copies of its moments",
        ),
    )
