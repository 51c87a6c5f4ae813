"""How much of --time-budget and --pass-budget a run has spent, and when they end it."""

import math

from zo_fed.methods.options import TrainingOptions
from zo_fed.store.ledger import Ledger, Line


class Budgets:
    def __init__(self, options: TrainingOptions, ledger: Ledger) -> None:
        self._options, self._rounds = options, ledger.rounds
        self._seconds = ledger.seconds_in_rounds() if options.time_budget else 0.0
        self._passes = ledger.round_line(ledger.rounds).get("forward_passes", 0)

    def count(self, line: Line) -> None:
        self._seconds += line["seconds"]
        self._rounds, self._passes = line["round"], line["forward_passes"]

    @property
    def spent(self) -> float:
        """The share of whichever runs out first; 0 without any."""
        seconds, passes = self._options.time_budget, self._options.pass_budget
        return float(
            max(self._seconds / (seconds or math.inf), self._passes / (passes or math.inf))
        )

    @property
    def last_round(self) -> int:
        """The last one that would end within the budgets, at the mean cost of those so far."""
        if not self.spent:
            return self._options.iterations
        affordable = int(self._rounds / self.spent + 1e-9)
        return min(self._options.iterations, max(self._rounds, affordable))
