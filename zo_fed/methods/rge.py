"""DeComFL's randomised gradient estimate (Li et al., arXiv:2405.15861). See docs/method.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from zo_fed.config.section import Values, option
from zo_fed.errors import InputError
from zo_fed.methods import calibration
from zo_fed.methods.method import Method, Plan, Report, State, Update
from zo_fed.methods.options import OptimizerOptions, ProbeOptions
from zo_fed.tasks.options import trains_small_network
from zo_fed.zo.options import NO_LIMIT
from zo_fed.zo.terms import Array, Directions, Rule, Terms

if TYPE_CHECKING:
    from zo_fed.participant.client import Client
    from zo_fed.stages.aggregation import Reports


class Rge(Method):
    """All clients probe the same directions. The gradient is the mean of slope times direction."""

    class Options(OptimizerOptions, ProbeOptions):
        """Probes"""

        final_num_pert: int | None = option(
            None,
            "Let the number of directions grow evenly, from --num-pert in the first round to this "
            "in the last.",
            ge=1,
        )

    shares_probes = True

    def directions(self, round: int, step: int) -> Directions:
        return Directions(f"direction/{round}/{step}", self.num_directions(round))

    def gradient(self, directions: Directions, slopes: Array) -> Terms:
        return Terms(directions, slopes / len(slopes))

    def measure(self, client: Client, plan: Plan) -> Report:
        report = []
        for step in range(self.run.local_update_steps):
            directions = self.directions(plan.round, step)
            _, slopes = client.probe(directions)
            report.append(slopes.mean(axis=1))
            client.step(self.gradient(directions, report[-1]))
        return report

    def combine(self, reports: Reports, plan: Plan, state: State) -> Update:
        return [
            [self.gradient(self.directions(plan.round, step), slopes)]
            for step, slopes in enumerate(reports.aggregate())
        ]

    def num_directions(self, round: int) -> int:
        first: int = self.options.num_pert
        growth: int = (self.options.final_num_pert or first) - first
        return first + growth * (round - 1) // max(1, self.run.iterations - 1)

    def rule(self) -> Rule:
        options = self.options
        if options.optimizer == "adam":
            return Rule("adam", 0.0, options.weight_decay, options.beta1, options.beta2)
        return Rule("sgd", options.momentum, options.weight_decay)

    def learning_rate(self, measured: calibration.Calibration) -> float:
        """Momentum lengthens each step by 1 / (1 - momentum). Adam's are made as long as SGD's."""
        rate: float = super().learning_rate(measured) * (1 - self.options.momentum)
        if self.options.optimizer == "adam":
            rate *= calibration.entry_size(measured, self.run, self.num_directions(1))
        return rate

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        # A pass costs little. Trained from scratch, the loss grows sharper than it was calibrated.
        images = {"num_pert": 50, "lr_schedule": "linear"}
        return {**(images if trains_small_network(given) else {}), **cls.defaults}

    def check(self) -> None:
        first, last = self.options.num_pert, self.options.final_num_pert
        if last and first > last:
            raise InputError(f"--num-pert={first} is more than --final-num-pert={last}")
        if last and self.run.iterations == NO_LIMIT:
            raise InputError("--final-num-pert needs --iterations, to know the last round")
        super().check()
