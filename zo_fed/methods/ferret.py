"""Ferret (Shu et al., arXiv:2409.06277): backpropagate, and send the change's projections.

A client takes local steps of SGD. It shares K random directions among the tensors, by the size of
each one's change d, and sends V^T d / k for a tensor's k directions V. Every replica then adds
V V^T d / k, whose expectation is d.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from zo_fed.errors import InputError
from zo_fed.methods import calibration
from zo_fed.methods.method import MOST_SCALARS, Method, Plan, Report, State, Update
from zo_fed.methods.options import DirectionOptions, ServerOptions
from zo_fed.zo.terms import MOST_TERMS, Directions, Terms

if TYPE_CHECKING:
    from zo_fed.participant.client import Client
    from zo_fed.stages.aggregation import Reports


class Ferret(Method):
    class Options(ServerOptions, DirectionOptions):
        pass

    backpropagates = True
    defaults = {"num_pert": 4096}
    incompatible = {
        "--objective": "it has no gradient",
        "--dp-epsilon": "the private step clips slopes, not gradients",
        "--device-map": "it backpropagates on one device",
        "--secure-aggregation": "each client has directions of its own, so reports do not add up",
        **dict.fromkeys(
            ("--aggregation", "--byz-type", "--compression=sign"),
            "its clients share no directions to compare",
        ),
    }

    def directions(self, plan: Plan, client_id: int, tensor: int, count: int) -> Directions:
        return Directions(f"{plan.round}/{client_id}", count, tensor=tensor)

    def measure(self, client: Client, plan: Plan) -> Report:
        """One row for each tensor, in units of the learning rate."""
        changes = list(client.descend().values())
        if len(changes) > self.options.num_pert:
            raise InputError(f"--num-pert must be at least the {len(changes)} trained tensors")
        # One each, and the rest by their norms.
        ends = np.cumsum([change.norm().item() + 1e-30 for change in changes])
        spare = np.rint(ends / ends[-1] * (self.options.num_pert - len(changes)))
        counts = 1 + np.diff(spare, prepend=0).astype(int)
        return [
            client.project(change, self.directions(plan, client.id, tensor, count))
            / (count * (plan.lr or 1))
            for tensor, (change, count) in enumerate(zip(changes, counts, strict=True))
        ]

    def report_sizes(self, plan: Plan) -> list[int]:
        return [self.options.num_pert]

    def accepts(self, sizes: list[int], plan: Plan) -> bool:
        return bool(sum(sizes) == self.options.num_pert and min(sizes) > 0)

    def combine(self, reports: Reports, plan: Plan, state: State) -> Update:
        rate = self.options.server_lr or 1
        step = [
            Terms(self.directions(plan, client_id, tensor, len(row)), -rate * share * row)
            for client_id, rows, share in reports
            for tensor, row in enumerate(rows)
        ]
        return [step]

    def learning_rate(self, measured: calibration.Calibration) -> float:
        """Neither the gradient nor the projections' noise may take a step too far.

        That noise grows with the whole change, which adds up over the local steps.
        """
        bearable = super().learning_rate(measured) / self.run.local_update_steps
        return min(calibration.gradient_rate(measured), bearable)

    def check(self) -> None:
        """Unlike slopes, the projections do not grow in number with the steps or the batch."""
        if self.options.num_pert > MOST_SCALARS:
            raise InputError(f"--num-pert is over {MOST_SCALARS:,}")
        if self.options.num_pert * self.run.num_sample_clients > MOST_TERMS:
            raise InputError(f"--num-pert times --num-sample-clients is over {MOST_TERMS:,}")
