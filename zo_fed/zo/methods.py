"""The methods, by their names on the command line."""

from zo_fed.zo.fast import FAST
from zo_fed.zo.rge import RGE

METHODS = {"rge": RGE, "fast": FAST}
