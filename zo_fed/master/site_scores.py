"""For --eval-on=clients: have each client score its own rows, and pool the scores."""

import logging
from contextlib import suppress

from zo_fed.master.collector import Answer, TooFewAnswers
from zo_fed.master.questions import Questions
from zo_fed.master.race import race
from zo_fed.master.roster import Roster
from zo_fed.master.secure_sum import LostCohort, OtherCohort
from zo_fed.protocol import Instruction, Score
from zo_fed.protocol.scores import pooled
from zo_fed.stages.options import SMALLEST_COHORT
from zo_fed.store.folder import RunFolder
from zo_fed.store.ledger import Line, score_line

log = logging.getLogger(__name__)


class SiteScores:
    """A score is complete if every client of the last complete one is in it, or is shut out."""

    def __init__(self, folder: RunFolder, roster: Roster, questions: Questions) -> None:
        self._folder, self._roster, self._questions = folder, roster, questions
        complete = folder.ledger.comparable_scores() if folder.ledger.rounds else []
        self._expected: set[int] = {*(complete[-1].get("clients", ()) if complete else ())}
        # Those that were waited for in vain. They are not waited for again until they return.
        self._absent: set[int] = set()

    async def score(self, round: int) -> tuple[Score, Line] | None:
        """The pooled score, and what its line says of the clients. None if there is none."""
        roster, secure = self._roster, self._folder.spec.secure_aggregation
        if round != self._folder.ledger.rounds:  # which the clients have passed
            return None
        await roster.until(
            lambda: all(map(roster.is_idle, self._expected - self._absent - roster.shut_out)),
            self._folder.local.join_wait,
        )
        ids = sorted(filter(roster.is_idle, roster.present))
        self._absent = self._expected - roster.shut_out - {*ids}
        # A sum without one client would give that client's numbers away, by subtraction.
        possible = len(ids) >= SMALLEST_COHORT and not self._absent if secure else bool(ids)
        answers = await self._ask(round, ids) if possible else []
        if not answers:
            cause = roster.name(sorted(self._absent)) if self._absent else "some clients"
            log.warning("Round %d is not scored, because %s did not answer.", round, cause)
            return None
        scored = [answer.measurement.client_id for answer in answers]
        more: Line = {"clients": scored}
        if self._expected - roster.shut_out <= {*scored}:
            self._expected = {*scored}
        else:
            more["partial"] = True
        if not secure:
            more["sites"] = [_site_line(round, answer) for answer in answers]
        return pooled([answer.measurement.score for answer in answers]), more

    async def _ask(self, round: int, ids: list[int]) -> list[Answer]:
        answers: list[Answer] = []

        async def ask() -> None:
            with suppress(LostCohort, OtherCohort, TooFewAnswers):
                asked = Instruction(kind=Instruction.SCORE, base_round=round)
                answers.extend(await self._questions.ask_all(asked, ids))

        await race(ask(), self._roster.until(lambda: self._roster.present.isdisjoint(ids)))
        return answers


def _site_line(round: int, answer: Answer) -> Line:
    line = score_line(round, answer.measurement.score)
    return {"client": answer.measurement.client_id} | {
        name: value for name, value in line.items() if name not in ("event", "round")
    }
