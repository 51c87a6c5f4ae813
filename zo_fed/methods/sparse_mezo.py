"""Sparse MeZO (Liu et al., arXiv:2402.15751): probe and step along m * z.

The mask m keeps each tensor's smallest weights, which the paper finds to bear noise best. This is
its constant mask, taken from the base weights. Its dynamic mask follows the weights in training,
and replicas that round differently would not agree on that.
"""

from dataclasses import replace

from zo_fed.config.section import option
from zo_fed.methods.rge import Rge
from zo_fed.zo.terms import Family


class SparseMezo(Rge):
    class Options(Rge.Options):
        sparsity: float = option(
            0.8,
            "The share of each tensor's weights that is neither probed nor trained.",
            ge=0,
            lt=1,
        )

    defaults = {"grad_estimate_method": "rge-central"}
    incompatible = {
        "--perturbation=lowrank": "a mask undoes a direction's low rank",
        "--weight-decay": "it would change the weights that the mask leaves out",
    }

    def family(self) -> Family:
        return replace(super().family(), scaling="smallest", level=1 - self.options.sparsity)
