"""The master's loop. `_train_round` is one round."""

import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from itertools import count
from statistics import fmean, median
from typing import Any

import numpy as np

from zo_fed.config.spec import Spec
from zo_fed.errors import Diverged, InputError, RunError, StorageError
from zo_fed.master.admission import Admission
from zo_fed.master.budgets import Budgets
from zo_fed.master.collector import Answer, TooFewAnswers
from zo_fed.master.combining import combine
from zo_fed.master.data_stats import ClientDataStats
from zo_fed.master.divergence import DivergenceWatch
from zo_fed.master.drift import DriftCheck
from zo_fed.master.evaluation import EvaluationSchedule
from zo_fed.master.inbox import Inbox
from zo_fed.master.labels import find_labels
from zo_fed.master.meter import Meter, agreed_sketch
from zo_fed.master.questions import Questions
from zo_fed.master.race import race
from zo_fed.master.roster import Roster
from zo_fed.master.secure_sum import OtherCohort
from zo_fed.master.site_scores import SiteScores
from zo_fed.methods.calibration import Calibration
from zo_fed.methods.method import Plan
from zo_fed.protocol import Entry, Goodbye, Instruction, Measurement
from zo_fed.protocol.encoding import decode_row, instruction_for, new_entry
from zo_fed.report.progress import Progress
from zo_fed.store.folder import RunFolder

log = logging.getLogger(__name__)


class Master:
    """With `lockstep`, each evaluation ends before the next round: one replica serves both.

    With `verifies`, even a finished run waits for a client and the evaluator to show their pins.
    """

    def __init__(
        self, folder: RunFolder, progress: Progress, *, lockstep: bool, verifies: bool
    ) -> None:
        self.folder, self.progress = folder, progress
        self.lockstep, self._verifies = lockstep, verifies
        self.budgets = Budgets(folder.spec, folder.ledger)
        self._end_if_spent()
        spec, ledger = folder.spec, folder.ledger
        self._ledger, self._local = ledger, folder.local
        self._method, self._state = spec.new_method(), ledger.state() if ledger.rounds else {}
        self.roster = roster = Roster(ledger, spec.num_clients)
        self._data_stats, drift = ClientDataStats(folder), DriftCheck(spec, roster, ledger)
        admission = Admission(folder, roster, self._data_stats, grows=not verifies)
        self.inbox = Inbox(self._method, roster, admission, drift)
        self._questions = Questions(folder, self._method, roster, drift, progress)
        sites = SiteScores(folder, roster, self._questions) if spec.eval_on == "clients" else None
        self._evaluation = EvaluationSchedule(folder, roster, drift, progress, sites)
        self._meter = Meter(ledger, roster.traffic, asynchronous=spec.aggregation_mode == "async")
        self._watch = DivergenceWatch(ledger, private=bool(spec.dp_epsilon))
        self._calibrates = spec.lr is None
        scores_left = sites is not None and self._evaluation.is_due
        self.needs_clients = ledger.rounds < spec.iterations or scores_left or spec.lacks_labels

    @property
    def _spec(self) -> Spec:
        """Its labels, rate, clients and last round may change as the run goes."""
        return self.folder.spec

    async def run(self) -> None:
        goodbye = Goodbye(cause=Goodbye.LATER, reason="it was stopped")
        try:
            await self._begin()
            await race(self._train_and_finish(), self._evaluation.run())
            goodbye = Goodbye(cause=Goodbye.FINISHED)
        except RunError as error:
            cause = Goodbye.LATER if isinstance(error, StorageError) else Goodbye.STOPPED
            goodbye = Goodbye(cause=cause, reason=str(error))
            if isinstance(error, Diverged):
                self.folder.mark_diverged(str(error))
            raise
        finally:
            self.roster.dismiss(goodbye)

    async def tell_latecomers(self) -> None:
        """After the run. A participant that is just restarting would wait in vain for a master."""
        expected, wait = self.roster.members, self._local.join_wait
        if self._spec.has_evaluator and not self._evaluation.unfinished:
            expected += 1
        if self.roster.dismissed < expected:
            self.progress.waiting(f"Finished; waiting up to {wait:g} s to tell absent participants")
            await self.roster.until(lambda: self.roster.dismissed >= expected, wait)

    async def _begin(self) -> None:
        while self._spec.lacks_labels:
            await self._gather()
            await find_labels(self.folder, self.roster, self._questions)
        if self._verifies:
            shown = {0, self.roster.evaluator_id} if self._spec.has_evaluator else {0}
            await self.roster.until(lambda: shown <= self.inbox.admission.admitted)
        if self.needs_clients and self._spec.eval_on == "clients":
            await self._gather()

    async def _train_and_finish(self) -> None:
        if self._ledger.rounds < self._spec.iterations and self._spec.eval_on != "clients":
            await self._gather()
        await self._let_evaluation_go_first()
        while self._ledger.rounds < self._spec.iterations:
            await self._train_round(self._ledger.rounds + 1)
            await self._let_evaluation_go_first()
        if (self._ledger.fact("ending") or {}).get("round", 0) != self._ledger.rounds:
            absent = self.roster.absent_for(self._local.join_wait, self.roster.has_clients)
            await race(self._check_final_weights(), absent)
        if self._evaluation.unfinished:
            await self._with_evaluator(self._evaluation.caught_up())
        if self._evaluation.final_loss is not None:
            self._watch.see_final_score(self._evaluation.final_loss)
        if self._ledger.rounds:
            self._watch.check_moved()
        if self._evaluation.test_is_due:
            await self._with_evaluator(self._evaluation.test())

    async def _train_round(self, round: int) -> None:
        self._meter.start_round()
        lr = await self._learning_rate() * self._spec.rate_share(round, self.budgets.spent)
        outcome: Entry | Plan = self._method.plan(round, lr, self._state)
        phases = []
        try:
            while isinstance(outcome, Plan):
                phases.append(answers := await self._collect(instruction_for(outcome)))
                weights = self._data_stats.weights([a.measurement.client_id for a in answers])
                outcome = combine(self._spec, self._method, outcome, answers, weights, self._state)
        except OtherCohort:
            log.warning(
                "Round %d changes no weights: a client was lost after the others had masked "
                "their reports, so their sum cannot be opened",
                round,
            )
            self._store(new_entry(round, lr, self._method.family(), self._method.rule()), [])
        else:
            self._store(outcome, phases[0])
            self._watch.see(self._typical([answer.measurement.loss for answer in phases[0]]))

    def _store(self, entry: Entry, answers: list[Answer]) -> None:
        line = self._meter.line(entry.round, answers)
        if entry.round == 1 and self._calibrates:
            line["calibrated"] = True
        self._data_stats.write()
        self.folder.add_round(entry, line, self._state)
        self.budgets.count(line)
        self._end_if_spent()
        self.roster.announce()
        self._evaluation.announce()
        self.progress.trained(line, self.budgets.last_round)

    def _end_if_spent(self) -> None:
        """Make this the last round if a budget or --patience has run out, or a callback says so."""
        folder = self.folder
        spent = self.budgets.last_round == folder.ledger.rounds or folder.is_out_of_patience
        if (spent or folder.stop_requested) and folder.ledger.rounds < folder.spec.iterations:
            folder.change(iterations=folder.ledger.rounds)

    async def _gather(self) -> None:
        """Begin with every client, so that the order in which they start changes nothing.

        A run that resumes, or that was given --min-clients, waits only so long for absent ones.
        """
        roster, deadline = self.roster, None
        may_go_without = self._ledger.rounds or self._local.min_clients
        while len(roster.present) < max(roster.members, self._spec.fewest_reports):
            self._questions.say_who_is_missing()
            fewest = self._questions.policy(Instruction.MEASURE).present
            if may_go_without and len(roster.present) >= fewest:
                deadline = deadline or time.monotonic() + self._local.join_wait
            left = deadline - time.monotonic() if deadline else None
            if left is not None and left <= 0:
                if roster.connected.keys() - {roster.evaluator_id} <= roster.present:
                    return
                left = None  # for one that is loading or catching up, however long that takes
            await roster.change(left)

    async def _collect(self, instruction: Instruction) -> list[Answer]:
        round = instruction.base_round + 1
        try:
            answers = await self._questions.ask(instruction)
        except TooFewAnswers as few:
            spent = [m.client_id for m in few.unusable if m.outcome == Measurement.BUDGET_SPENT]
            if not (few.usable or spent):
                when = f"in round {round}" if round <= self._spec.iterations else "at the end"
                raise self._watch.error(f"every client's loss {when} is not finite") from None
            failed = self.roster.name(spent or [m.client_id for m in few.unusable])
            cause = "has no privacy budget left" if spent else "sent a reply that is not finite"
            needed = self._questions.policy(instruction.kind).usable
            raise RunError(
                f"round {round} has {few.usable} of the {needed} replies that it needs, as "
                f"{failed} {cause}. Resume with other clients, or export the rounds so far"
            ) from None
        self._meter.count(answers)
        if not any(np.isfinite(answer.sketch).all() for answer in answers):
            raise self._watch.error("the weights are not finite")
        return answers

    async def _learning_rate(self) -> float:
        if self._spec.lr is None:
            self.progress.waiting("Calibrating the learning rate")
            for attempt in count():
                with suppress(OtherCohort):
                    asked = Instruction(kind=Instruction.CALIBRATE, phase=attempt)
                    answers = await self._collect(asked)
                    break
            rows = np.array([decode_row(answer.measurement.rows[0]) for answer in answers])
            measured = Calibration(*(self._typical(column) for column in rows.T.tolist()))
            if measured.curvature <= 0:
                raise InputError(
                    "the loss does not change along any direction; see --trainable and --mu"
                )
            self.folder.change(lr=float(f"{self._method.learning_rate(measured):.2g}"))
            log.info("Calibrated --lr=%g, from a curvature of %.3g", self._spec.lr, measured[0])
        return self._spec.lr or 0.0

    async def _check_final_weights(self) -> None:
        """No round has measured the last one's result. Its sketch is what replays are held to."""
        round = self._ledger.rounds
        answers = await self._collect(Instruction(kind=Instruction.CHECK, base_round=round))
        self._watch.see_final_loss(self._typical([answer.measurement.loss for answer in answers]))
        self._watch.see_final_weights(sketch := agreed_sketch(answers, round))
        self._ledger.set_facts(ending={"round": round, "sketch": sketch})

    async def _let_evaluation_go_first(self) -> None:
        """Where one replica both scores and measures, or the score may end the run."""
        roster = self.roster
        if self.lockstep or self._spec.eval_on == "clients":
            await self._evaluation.caught_up()
        elif self._spec.patience and self._evaluation.is_due:
            gone = roster.until(lambda: roster.evaluator_id not in roster.connected)
            await race(self._evaluation.caught_up(), gone)
        self._end_if_spent()

    async def _with_evaluator(self, work: Coroutine[Any, Any, None]) -> None:
        roster, wait = self.roster, self._local.eval_wait
        absent = roster.absent_for(
            wait,
            lambda: roster.evaluator_id in roster.connected,
            lambda: self.progress.waiting(f"Waiting up to {wait:g} s for the evaluator"),
        )
        if await race(work, absent) == 1:
            log.warning("No evaluator came within %g s; `zo-fed score` scores any round.", wait)

    def _typical(self, values: list[float]) -> float:
        """A run that guards its reports against faulty clients guards its other figures too."""
        return fmean(values) if self._spec.aggregation == "mean" else median(values)
