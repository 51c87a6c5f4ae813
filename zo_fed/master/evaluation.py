"""Have each checkpoint scored, in order, beside the training; then the test split."""

import asyncio
import logging
import math

from zo_fed.errors import InputError
from zo_fed.master.drift import DriftCheck
from zo_fed.master.peer import Stage
from zo_fed.master.roster import Roster
from zo_fed.master.site_scores import SiteScores
from zo_fed.protocol import Goodbye, Instruction, Score
from zo_fed.protocol.replies import Refusal, is_finite_score
from zo_fed.protocol.scores import by_class
from zo_fed.report.progress import Progress
from zo_fed.store.folder import RunFolder
from zo_fed.store.ledger import Line, score_line
from zo_fed.store.pins import TEST_DATA

log = logging.getLogger(__name__)


class EvaluationSchedule:
    def __init__(
        self,
        folder: RunFolder,
        roster: Roster,
        drift: DriftCheck,
        progress: Progress,
        sites: SiteScores | None,
    ) -> None:
        """Without `sites`, the evaluator scores."""
        self._sites = sites
        self._folder, self._roster, self._drift, self._progress = folder, roster, drift, progress
        self._ledger = folder.ledger
        # The last checkpoint dealt with. A folder without entries starts afresh.
        self._done = self._ledger.last_scored() if self._ledger.rounds else -1
        # Of the last round, once it is known. It may not be finite.
        self.final_loss = (self._ledger.score_line(folder.spec.iterations) or {}).get("loss")
        self._news, self._idle = asyncio.Event(), asyncio.Event()

    @property
    def is_due(self) -> bool:
        return self._next() <= self._ledger.rounds

    @property
    def unfinished(self) -> bool:
        return self._next() < math.inf

    async def run(self) -> None:
        while True:
            self._news.clear()
            if self._next() > self._ledger.rounds:
                self._idle.set()
                await self._news.wait()
                continue
            round = int(self._next())
            if self._sites is None:
                self._record(round, await self._score(round), {})
            elif scored := await self._sites.score(round):
                self._record(round, *scored)
            self._done = round

    def announce(self) -> None:
        """The ledger has a new entry."""
        self._idle.clear()
        self._news.set()

    async def caught_up(self) -> None:
        await self._idle.wait()

    @property
    def test_is_due(self) -> bool:
        """After the last evaluation, unless the round that validation picks has been tested."""
        ready = TEST_DATA in self._folder.pins and not self.unfinished
        return ready and self._ledger.best_round() is not None and not self._ledger.test_line()

    async def test(self) -> None:
        round = self._ledger.best_round() or 0
        self._progress.waiting(f"Scoring round {round:,}, the best, on the test split")
        score = await self._score(round, Instruction.TEST)
        if not (score.examples and is_finite_score(score)):
            log.warning("The evaluator has no finite score of the test split.")
            return
        self._ledger.set_facts(test=score_line(round, score) | {"event": "test"})

    def _next(self) -> float:
        every, last = self._folder.spec.eval_iterations, self._folder.spec.iterations
        if not every or self._done >= last:
            return math.inf
        return min((self._done // every + 1) * every, last)

    async def _score(self, round: int, kind: Instruction.Kind = Instruction.SCORE) -> Score:
        roster = self._roster
        while True:
            peer = roster.connected.get(roster.evaluator_id)
            if peer is None or peer.stage != Stage.PRESENT:
                await roster.change()
            elif peer.round > round:
                cause = Goodbye.REWIND if kind == Instruction.TEST else Goodbye.REBUILD
                roster.refuse(peer, Refusal(f"it is past round {round}", cause))
            elif reply := await peer.ask(Instruction(kind=kind, base_round=round)):
                self._drift.compare(round, [peer])
                if not peer.drifted:
                    return reply.score

    def _record(self, round: int, score: Score, more: Line) -> None:
        finite, best_by = is_finite_score(score), self._folder.spec.best_by
        if best_by not in (None, "loss", *score.metrics):
            names = ", ".join(["loss", *sorted(score.metrics)])
            raise InputError(f"--best-by={best_by} is not one of this run's metrics: {names}")
        if round == self._folder.spec.iterations:
            self.final_loss = score.loss if finite else math.nan
        if not finite:
            log.warning("Refused the score of round %d: it is not finite", round)
            return
        line = score_line(round, score)
        line["forward_passes"] = self._folder.totals(round)["forward_passes"]
        self._folder.add_score(line | more, score.headline, by_class(score))
        self._progress.scored(line, score.headline)
