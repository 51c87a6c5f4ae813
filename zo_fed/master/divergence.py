"""Notice that a run has diverged or has trained nothing, and find its last good round."""

import math
from collections import deque
from statistics import median

from zo_fed.errors import Diverged, InputError
from zo_fed.protocol.encoding import decode_row
from zo_fed.store.ledger import Ledger
from zo_fed.zo.sketches import Sketch

_WINDOW = 10
# In multiples of the first loss, or of a coin toss's if that is higher. One batch's loss varies,
# and a validation loss rises with overfitting, so either alone must be far higher than a median.
_GOOD, _DIVERGED, _DIVERGED_ALONE = 1.5, 3.0, 30.0
# Of the weights' norm. Some start from 0, so this is generous.
_GROWTH = 1e9


class DivergenceWatch:
    def __init__(self, ledger: Ledger, *, private: bool) -> None:
        """A `private` run's training losses are mostly noise, and are not judged."""
        self._ledger, self._private = ledger, private
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._start = ledger.round_line(1).get("loss")

    def see(self, loss: float) -> None:
        """Raise if, with this loss of a stored round, the run has diverged."""
        self._start = loss if self._start is None else self._start
        self._recent.append(loss)
        if len(self._recent) == _WINDOW:
            self._check(median(self._recent), _DIVERGED)

    def see_final_loss(self, loss: float) -> None:
        """Of the weights after the last round. A short run has filled no window."""
        self._check(loss, _DIVERGED_ALONE)
        latest = [*self._recent, loss][(len(self._recent) + 1) // 2 :]
        if len(latest) >= 3:
            self._check(median(latest), _DIVERGED)

    def see_final_weights(self, sketch: Sketch) -> None:
        """All that a private run without evaluations can be judged by."""
        first = (self._ledger.sketch(0) or [math.inf])[0]
        if sketch and sketch[0] > _GROWTH * max(first, 1):
            raise self.error(f"the weights' norm went from {first:.3g} to {sketch[0]:.3g}")

    def see_final_score(self, loss: float) -> None:
        first = (self._ledger.score_line(0) or {}).get("loss", math.inf)
        if not (math.isfinite(loss) and loss <= _limit(first, _DIVERGED_ALONE)):
            raise self.error(f"the validation loss went from {first:.3g} to {loss:.3g}")

    def check_moved(self) -> None:
        for entry in self._ledger.entries(self._ledger.rounds):
            rows = (terms.coefficients for step in entry.steps for terms in step.terms)
            if entry.rule.name == "weights" or any(decode_row(row).any() for row in rows):
                return
        raise InputError(
            "nothing was trained, as the loss changed along no direction; start a new run with a "
            "larger --mu, or see --trainable and --objective"
        )

    def error(self, symptom: str) -> Diverged:
        if not (rounds := self._ledger.rounds):
            return Diverged(f"{symptom}; try a smaller --mu, or --model-dtype=float32")
        return Diverged(
            f"the run diverged and stopped after round {rounds}: {symptom}. Start a new one with "
            f"a lower --lr; `zo-fed export --round={self._last_good()}` has its last good round"
        )

    def _last_good(self) -> int:
        if self._private:
            return self._ledger.best_round() or 0
        # A round's loss is measured before its step, on the weights of the round before.
        limit, rounds = _limit(self._start or 0, _GOOD), range(self._ledger.rounds, 0, -1)
        return (
            next(
                (r for r in rounds if self._ledger.round_line(r).get("loss", math.inf) <= limit), 1
            )
            - 1
        )

    def _check(self, loss: float, multiple: float) -> None:
        if not self._private and loss > _limit(self._start or 0, multiple):
            raise self.error(f"the loss rose from {self._start:.3g} to {loss:.3g}")


def _limit(start: float, multiple: float) -> float:
    return multiple * max(abs(start), math.log(2))
