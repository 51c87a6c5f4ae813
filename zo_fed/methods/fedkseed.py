"""FedKSeed (Qin et al., arXiv:2312.06353): every direction comes from a pool of K.

Each client takes many local steps along directions that it draws from the pool. The master adds
their slopes to one total for each direction, and the model is w0 - lr * sum(total[j] * z[j]). So
one entry of K scalars brings any replica up to date.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from zo_fed.config.section import option
from zo_fed.methods.method import MOST_SCALARS, Method, Plan, Report, State, Update
from zo_fed.methods.options import ProbeOptions
from zo_fed.zo.addresses import generator
from zo_fed.zo.terms import Directions, Rule, Terms

if TYPE_CHECKING:
    from zo_fed.participant.client import Client
    from zo_fed.stages.aggregation import Reports


class FedKSeed(Method):
    class Options(ProbeOptions):
        num_seeds: int = option(
            4096, "The number of directions in the fixed pool.", ge=1, le=MOST_SCALARS
        )
        seed_sampling: Literal["uniform", "pro"] = option(
            "uniform",
            "With uniform, all directions of the pool are equally likely. With pro, those whose "
            "slopes were steep are drawn more often.",
        )

    # Those of the authors' code. A round is long, so a run has few.
    defaults = {
        "iterations": 40,
        "eval_iterations": 1,
        "num_pert": 1,
        "local_update_steps": 200,
        "train_batch_size": 1,
        "grad_estimate_method": "rge-central",
        "mu": 5e-4,
    }
    incompatible = {
        "--aggregation-mode=async": "each entry holds the totals of one round",
        "--secure-aggregation": "each client has directions of its own, so reports do not add up",
        **dict.fromkeys(
            ("--aggregation", "--byz-type", "--compression=sign"),
            "its clients share no directions to compare",
        ),
    }

    def rule(self) -> Rule:
        return Rule("total")

    def plan(self, round: int, lr: float, state: State) -> Plan:
        if self.options.seed_sampling == "uniform" or "sizes" not in state:
            return Plan(round, lr)
        # The softmax of each direction's mean absolute slope, scaled to lie between 0 and 1.
        steepness = state["sizes"] / np.maximum(state["draws"], 1)
        odds = np.exp((steepness - steepness.min()) / (np.ptp(steepness) or 1))
        return Plan(round, lr, message=odds / odds.sum())

    def drawn(self, plan: Plan, client_id: int) -> NDArray[np.intp]:
        """A client's directions, as `[steps, num_pert]`. The master works them out too."""
        chances = plan.message / plan.message.sum() if len(plan.message) else None
        shape = self.run.local_update_steps, self.options.num_pert
        rng = generator(self.run.seed, "pool", plan.round, client_id)
        return rng.choice(self.options.num_seeds, shape, p=chances)

    def measure(self, client: Client, plan: Plan) -> Report:
        report = []
        for indices in self.drawn(plan, client.id):
            directions = Directions("pool", indices)
            _, slopes = client.probe(directions)
            report.append(slopes.mean(axis=1))
            client.step(Terms(directions, report[-1] / len(directions)))
        return [np.concatenate(report)]

    def report_sizes(self, plan: Plan) -> list[int]:
        return [self.run.local_update_steps * self.options.num_pert]

    def combine(self, reports: Reports, plan: Plan, state: State) -> Update:
        size = self.options.num_seeds
        totals, sizes, draws = (
            state.setdefault(name, np.zeros(size)) for name in ("totals", "sizes", "draws")
        )
        for client_id, [slopes], share in reports:
            indices = self.drawn(plan, client_id).ravel()
            np.add.at(totals, indices, plan.lr * share * slopes / self.options.num_pert)
            np.add.at(sizes, indices, np.abs(slopes))
            np.add.at(draws, indices, 1)
        return [[Terms(Directions("pool", size), -totals)]]
