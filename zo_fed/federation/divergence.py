"""Notice that a run has diverged, and remember its last good round."""

import math
from collections import deque
from statistics import median

from zo_fed.errors import Diverged
from zo_fed.federation.ledger import Ledger

_WINDOW = 10
# In multiples of the first round's loss, or of a coin toss's if that is higher.
_GOOD, _DIVERGED = 1.5, 3.0


class DivergenceWatch:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._start = ledger.round_line(1).get("loss")

    def see(self, loss: float) -> None:
        """Raise if, with this loss of a stored round, the run has diverged."""
        if self._start is None:
            self._start = loss
        self._recent.append(loss)
        if len(self._recent) == _WINDOW and median(self._recent) > self._limit(_DIVERGED):
            raise self.error(f"the loss rose from {self._start:.3g} to {median(self._recent):.3g}")

    def error(self, symptom: str) -> Diverged:
        if not self._ledger.rounds:
            return Diverged(f"{symptom}; try a smaller --mu, or --model-dtype=float32")
        # A round's loss is measured before its step, on the weights of the round before.
        rounds = range(self._ledger.rounds, 0, -1)
        losses = ((round, self._ledger.round_line(round)["loss"]) for round in rounds)
        good = next((round for round, loss in losses if loss <= self._limit(_GOOD)), 1)
        return Diverged(
            f"the run diverged and stopped after round {self._ledger.rounds}: {symptom}. Start a "
            f"new one with a lower --lr; `zo-fed export --round={good - 1}` has its last good round"
        )

    def _limit(self, multiple: float) -> float:
        return multiple * max(self._start or 0.0, math.log(2))
