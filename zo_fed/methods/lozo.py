"""LOZO (Chen et al., arXiv:2410.07698): directions U V^T, whose V stays for many steps.

With factors of rank r and the slope c along U V^T, a step is W <- W - lr * c * U V^T / r. Our
direction is U V^T / sqrt(r), so that is the usual slope times direction. The steps of one
interval add up to a matrix of rank r for each of --num-pert.
"""

from zo_fed.config.section import option
from zo_fed.errors import InputError
from zo_fed.methods.rge import Rge
from zo_fed.zo.tables import PERTURBATIONS
from zo_fed.zo.terms import Directions


class Lozo(Rge):
    class Options(Rge.Options):
        subspace_interval: int = option(
            50, "The number of steps for which the directions keep their right factors.", ge=1
        )

    defaults = {
        "perturbation": "lowrank-gaussian",
        "rank": 2,
        "grad_estimate_method": "rge-central",
    }

    def directions(self, round: int, step: int) -> Directions:
        steps_before = (round - 1) * self.run.local_update_steps + step
        return Directions(
            f"direction/{round}/{step}",
            self.num_directions(round),
            right_address=f"subspace/{steps_before // self.options.subspace_interval}",
        )

    def check(self) -> None:
        if not PERTURBATIONS[self.options.perturbation].low_rank:
            raise InputError("--method=lozo needs a --perturbation of low rank")
        super().check()
