"""The methods, by their names on the command line."""

from dataclasses import replace

from zo_fed.config.names import FIRST_ORDER
from zo_fed.zo.fast import FAST
from zo_fed.zo.rge import RGE

METHODS = {
    "rge": RGE,
    "fast": FAST,
    "hiso": replace(RGE, preconditioned=True),
    **dict.fromkeys(FIRST_ORDER, replace(RGE, report_size=lambda directions: 0)),
}
