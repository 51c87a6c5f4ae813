"""The methods, one file each. docs/new-method.md shows how to write another."""

from zo_fed.config.section import Section, option
from zo_fed.methods.method import Method, Plan
from zo_fed.methods.options import DirectionOptions, ProbeOptions
from zo_fed.methods.rge import Rge
from zo_fed.zo.terms import Directions, Family, Grid, Rule, Terms

__all__ = [
    "DirectionOptions",
    "Directions",
    "Family",
    "Grid",
    "Method",
    "Plan",
    "ProbeOptions",
    "Rge",
    "Rule",
    "Section",
    "Terms",
    "option",
]
