"""First-order baselines: FedAvg, and the adaptive servers of Reddi et al., arXiv:2003.00295."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from zo_fed.config.section import Values, option
from zo_fed.methods import calibration
from zo_fed.methods.method import WeightMethod
from zo_fed.methods.options import ServerOptions, SgdOptions
from zo_fed.tasks.options import trains_small_network

if TYPE_CHECKING:
    from torch import Tensor

    from zo_fed.participant.client import Client

_EPSILON = 1e-8
# The length of an adaptive server's step over all trained weights, unless --server-lr is given.
_SERVER_STEP = 0.2


class FedAvg(WeightMethod):
    class Options(ServerOptions, SgdOptions):
        pass

    _FOR_IMAGES = {"lr": 0.05}
    backpropagates = True
    incompatible = {
        "--objective": "it has no gradient",
        "--device-map": "it backpropagates on one device",
        "--secure-aggregation": "it runs only in the simulation, where nothing is sent",
        **dict.fromkeys(
            ("--aggregation", "--byz-type", "--compression", "--aggregation-mode", "--dp-epsilon"),
            "its clients send weights, not scalars",
        ),
    }

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        # These networks' curvature is spread over many directions, so its trace is too cautious.
        return dict(cls._FOR_IMAGES) if trains_small_network(given) else {}

    def change(self, client: Client) -> Mapping[str, Tensor]:
        return client.descend(self.options.momentum, self.options.weight_decay)

    def apply(self, weight: Tensor, change: Tensor, state: dict[str, Tensor], size: int) -> None:
        weight.add_(change, alpha=self.options.server_lr or 1)

    def learning_rate(self, measured: calibration.Calibration) -> float:
        # Momentum lengthens a step, but starts anew in each round.
        lengthening: float = min(1 / (1 - self.options.momentum), self.run.local_update_steps)
        return calibration.gradient_rate(measured) / lengthening


class FedAdagrad(FedAvg):
    """Algorithm 2 of the paper, with both moments from 0."""

    class Options(FedAvg.Options):
        beta1: float = option(
            0.9, "The decay of the running mean of the updates, as in Adam.", ge=0, lt=1
        )

    _FOR_IMAGES = {"lr": 0.05, "server_lr": 0.003}

    def apply(self, weight: Tensor, change: Tensor, state: dict[str, Tensor], size: int) -> None:
        if not state:
            state.update(
                mean=weight.new_zeros(weight.shape), squares=weight.new_zeros(weight.shape)
            )
        self.take_in(state["squares"], change.square())
        step = state["mean"].lerp_(change, 1 - self.options.beta1)
        rate = self.options.server_lr or float(f"{self.default_rate(size):.2g}")
        weight.addcdiv_(step, state["squares"].sqrt() + _EPSILON, value=rate)

    def take_in(self, squares: Tensor, square: Tensor) -> None:
        squares += square

    def default_rate(self, size: int) -> float:
        """Its first steps are as long as Adam's, whose squares are scaled by 1 - 0.999."""
        return _SERVER_STEP / math.sqrt(size * 0.001)


class FedAdam(FedAdagrad):
    class Options(FedAdagrad.Options):
        beta2: float = option(
            0.999, "The decay of the running mean of their squares, as in Adam.", ge=0, lt=1
        )

    def take_in(self, squares: Tensor, square: Tensor) -> None:
        squares.lerp_(square, 1 - self.options.beta2)

    def default_rate(self, size: int) -> float:
        """It moves each weight by about its rate, whatever the gradient's size."""
        return _SERVER_STEP / math.sqrt(size)


class FedYogi(FedAdam):
    def take_in(self, squares: Tensor, square: Tensor) -> None:
        squares -= (1 - self.options.beta2) * square * (squares - square).sign()
