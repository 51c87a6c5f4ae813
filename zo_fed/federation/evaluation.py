"""The master's side of evaluation: have each checkpoint scored, in order, beside the training."""

import asyncio
import logging
import math
import time

from zo_fed.federation.checks import Refusal
from zo_fed.federation.folder import RunFolder
from zo_fed.federation.ledger import score_line
from zo_fed.federation.peer import Stage
from zo_fed.federation.roster import Roster
from zo_fed.protocol import Goodbye, Instruction, Score
from zo_fed.report.progress import Progress

log = logging.getLogger(__name__)


class Evaluation:
    def __init__(self, folder: RunFolder, roster: Roster, progress: Progress) -> None:
        self._folder, self._roster, self._progress = folder, roster, progress
        self._spec, self._ledger = folder.spec, folder.ledger
        # The last checkpoint dealt with. A folder without entries starts afresh.
        self._done = self._ledger.last_scored() if self._ledger.rounds else -1
        self._news, self._idle = asyncio.Event(), asyncio.Event()

    @property
    def unfinished(self) -> bool:
        return self._next() < math.inf

    def is_checkpoint(self, round: int) -> bool:
        every = self._spec.eval_iterations
        return bool(every) and (round % every == 0 or round == self._spec.iterations)

    async def run(self) -> None:
        while True:
            self._news.clear()
            if self._next() > self._ledger.rounds:
                self._idle.set()
                await self._news.wait()
                continue
            round = int(self._next())
            self._record(round, await self._score(round))
            self._done = round

    def announce(self) -> None:
        """The ledger has a new entry."""
        self._idle.clear()
        self._news.set()

    async def caught_up(self) -> None:
        await self._idle.wait()

    async def evaluator_absent_for(self, seconds: float) -> None:
        """Return once no evaluator has been connected for this long."""
        roster = self._roster
        while True:
            while roster.evaluator_place in roster.seated:
                await roster.change()
            self._progress.waiting(f"Waiting up to {seconds:g} s for the evaluator")
            deadline = time.monotonic() + seconds
            while roster.evaluator_place not in roster.seated:
                if time.monotonic() >= deadline:
                    return
                await roster.change(deadline - time.monotonic())

    def _next(self) -> float:
        every, last = self._spec.eval_iterations, self._spec.iterations
        if not every or self._done >= last:
            return math.inf
        return min((self._done // every + 1) * every, last)

    async def _score(self, round: int) -> Score:
        roster = self._roster
        while True:
            peer = roster.seated.get(roster.evaluator_place)
            if peer is None or peer.stage != Stage.PRESENT:
                await roster.change()
            elif peer.round > round:
                roster.refuse(peer, Refusal(f"it is past round {round}", Goodbye.REBUILD))
            elif reply := await peer.ask(Instruction(kind=Instruction.SCORE, base_round=round)):
                agreed = self._ledger.round_line(round + 1).get("base_sketch", ())
                roster.compare(round, [peer], agreed)
                if not peer.drifted:
                    return reply.score

    def _record(self, round: int, score: Score) -> None:
        if not math.isfinite(score.loss + sum(score.metrics.values())):
            log.warning("Refused the score of round %d: it is not finite", round)
            return
        line = score_line(round, score)
        line["forward_passes"] = self._folder.totals(round)["forward_passes"]
        self._folder.add_score(line)
        self._progress.scored(line)
