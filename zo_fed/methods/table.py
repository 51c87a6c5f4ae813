"""The methods, by their names on the command line."""

from zo_fed.config.plugins import Registry
from zo_fed.config.section import Section, option
from zo_fed.methods.fast import Fast
from zo_fed.methods.fedkseed import FedKSeed
from zo_fed.methods.fedopt import FedAdagrad, FedAdam, FedAvg, FedYogi
from zo_fed.methods.ferret import Ferret
from zo_fed.methods.fzoo import Fzoo
from zo_fed.methods.hiso import HiSo
from zo_fed.methods.lozo import Lozo
from zo_fed.methods.method import Method
from zo_fed.methods.rge import Rge
from zo_fed.methods.sparse_mezo import SparseMezo

DEFAULT_METHOD = "rge"
METHODS: Registry[type[Method]] = Registry(
    "method",
    {
        "rge": Rge,
        "fast": Fast,
        "hiso": HiSo,
        "fedkseed": FedKSeed,
        "fzoo": Fzoo,
        "lozo": Lozo,
        "sparse-mezo": SparseMezo,
        "ferret": Ferret,
        "fedavg": FedAvg,
        "fedadam": FedAdam,
        "fedadagrad": FedAdagrad,
        "fedyogi": FedYogi,
    },
)


class MethodChoice(Section):
    """The method"""

    method: str = option(
        DEFAULT_METHOD,
        "The training method. Choose fast for the best accuracy in the least time, and rge to "
        "reproduce DeComFL. ferret, fedavg, fedadam, fedadagrad and fedyogi are baselines that "
        "backpropagate.",
        max_length=100,
    )
