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

    lr: float | None = option(None, "Learning rate. Default: calibrated before round 1.", ge=0)
    lr_schedule: Literal["constant", "linear", "cosine"] = option(
        "constant", "How the rate falls after the warm-up (for images, linear by default)."
    )
    warmup_iterations: int = option(0, "Rounds in which the rate rises evenly.", ge=0)
    time_budget: float | None = option(
        None, "Seconds of training, without loading and evaluation, that the run may take.", gt=0
    )
    pass_budget: int | None = option(
        None, "Forward passes, over all clients, that training may take.", ge=1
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

    num_pert: int = option(5, "Directions in a step (for images, 50 by default).", ge=1)
    perturbation: str = option("gaussian", "The family of directions.")
    rank: int = option(1, "Rank of a low-rank direction in each matrix.", ge=1, le=256)

    def check(self) -> None:
        if self.rank > 1 and not PERTURBATIONS[self.perturbation].low_rank:
            raise InputError(f"--rank={self.rank} needs --perturbation=lowrank")


class ProbeOptions(DirectionOptions):
    """Probes"""

    grad_estimate_method: str = option(DEFAULT_ESTIMATOR, "Forward or central differences.")
    # A shorter probe is lost in the rounding of float32 weights and losses.
    mu: float = option(1e-3, "Length of a probe along a direction.", ge=1e-6)


class ServerOptions(Section):
    """Methods that backpropagate"""

    server_lr: float | None = option(
        None, "The server's rate. Default: 1; if it adapts, by the model's size.", gt=0
    )


class SgdOptions(Section):
    """The optimiser"""

    momentum: float = option(0.0, "Momentum, as in torch.optim.SGD.", ge=0, lt=1)
    weight_decay: float = option(0.0, "Weight decay, as in torch.optim.SGD.", ge=0, le=1e6)


class OptimizerOptions(SgdOptions):
    """The optimiser"""

    optimizer: Literal["sgd", "adam"] = option("sgd", "The update rule, as in torch.optim.")
    beta1: float = option(0.9, "Smoothing of the mean, as in Adam.", needs=_ADAM, ge=0, lt=1)
    beta2: float = option(0.999, "Smoothing of the squares, as in Adam.", needs=_ADAM, ge=0, lt=1)

    clashes: ClassVar[Sequence[Clash]] = (
        ("--optimizer=adam", "--momentum", "Adam's momentum is --beta1"),
        (
            "--optimizer=adam",
            "--local-update-steps",
            "local steps would need copies of its moments",
        ),
    )
