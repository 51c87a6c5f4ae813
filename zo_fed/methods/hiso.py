"""HiSo (Li et al., arXiv:2506.02370): probe and step along z / sqrt(H), entry by entry.

H starts at 1. After each round it takes in the square of the last step's gradient estimate.
"""

from dataclasses import replace

from zo_fed.config.section import option
from zo_fed.methods import calibration
from zo_fed.methods.rge import Rge
from zo_fed.zo.terms import Rule


class HiSo(Rge):
    class Options(Rge.Options):
        hessian_smooth: float = option(
            0.95,
            "The decay of the running mean of squared updates, which estimates the curvature.",
            ge=0,
            le=1,
        )

    incompatible = {
        "--optimizer=adam": "each divides by a running mean of squares",
        "--perturbation=lowrank": "dividing a direction entry by entry undoes its low rank",
        "--aggregation-mode=async": "a late reply's directions were divided by an earlier mean",
        "--device-map": "H must lie on the one device that computes",
    }

    def rule(self) -> Rule:
        return replace(super().rule(), preconditioning=self.options.hessian_smooth)

    def learning_rate(self, measured: calibration.Calibration) -> float:
        """Steps as long as SGD's, once H has settled where H = size^2 / H^2."""
        size = calibration.entry_size(measured, self.run, self.num_directions(1))
        return float(super().learning_rate(measured) * size ** (2 / 3))
