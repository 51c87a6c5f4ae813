"""The master: samples clients, aggregates their slopes and keeps the ledger. It holds no model."""

import logging
import time
from itertools import islice
from statistics import fmean, median

import numpy as np

from zo_fed.config.names import FIRST_ORDER
from zo_fed.errors import InputError, RunError, StorageError
from zo_fed.federation.aggregation import aggregate
from zo_fed.federation.collection import Answer, Collection, Quorum
from zo_fed.federation.divergence import DivergenceWatch
from zo_fed.federation.evaluation import Evaluation
from zo_fed.federation.folder import RunFolder
from zo_fed.federation.ledger import Line
from zo_fed.federation.race import race
from zo_fed.federation.roster import Roster
from zo_fed.protocol import Entry, Goodbye, Instruction
from zo_fed.report.progress import Progress
from zo_fed.zo import rge, schedules

log = logging.getLogger(__name__)


class Master:
    """With `lockstep`, each evaluation ends before the next round: one replica serves both."""

    def __init__(self, folder: RunFolder, progress: Progress, *, lockstep: bool = False) -> None:
        self.folder, self.progress, self.roster = folder, progress, Roster(folder)
        self._spec, self._ledger, self._lockstep = folder.spec, folder.ledger, lockstep
        self._quorum = Quorum.of(folder.spec, folder.local)
        self._evaluation = Evaluation(folder, self.roster, progress)
        self._collection = Collection(self.roster, folder.spec, self._quorum)
        self._watch = DivergenceWatch(folder.ledger)
        self._passes = folder.totals(self._ledger.rounds)["forward_passes"]
        self._cut = self._ledger.round_line(self._ledger.rounds).get("cut", 0)
        self.needs_clients = self._ledger.rounds < self._spec.iterations
        self.needs_evaluator = self._evaluation.unfinished

    async def run(self) -> None:
        goodbye = Goodbye(cause=Goodbye.LATER, reason="it was stopped")
        try:
            await race(self._train_and_wait_for_scores(), self._evaluation.run())
            goodbye = Goodbye(cause=Goodbye.FINISHED)
        except RunError as error:
            cause = Goodbye.LATER if isinstance(error, StorageError) else Goodbye.STOPPED
            goodbye = Goodbye(cause=cause, reason=str(error))
            raise
        finally:
            self.roster.dismiss(goodbye)

    async def tell_latecomers(self) -> None:
        """After the run. A participant that is just restarting would wait in vain for a master."""
        scored = bool(self._spec.eval_iterations) and not self._evaluation.unfinished
        wait = self.folder.local.join_wait
        deadline = time.monotonic() + wait
        while self.roster.dismissed < self._spec.num_clients + scored:
            if (left := deadline - time.monotonic()) <= 0:
                return
            self.progress.waiting(f"Finished; waiting up to {wait:g} s to tell absent participants")
            await self.roster.change(left)

    async def _train(self) -> None:
        await self._gather()
        origin = None
        for round in range(self._ledger.rounds + 1, self._spec.iterations + 1):
            if self._lockstep:
                await self._evaluation.caught_up()
            start = time.perf_counter()
            origin = origin or start - self.folder.totals(round - 1)["train_seconds"]

            lr = await self._learning_rate() * schedules.rate_share(self._spec, round)
            directions = schedules.directions(self._spec, round)
            answers = await self._collect(
                Instruction(base_round=round - 1, lr=lr, directions=directions)
            )
            weights = self.roster.holdings.weights([a.measurement.place for a in answers])
            entry = Entry(round=round, lr=lr, steps=aggregate(self._spec, round, answers, weights))
            line = self._line(round, answers, start, origin)
            self.roster.holdings.record()
            self.folder.add_round(entry, line)
            self.roster.announce()
            self._evaluation.announce()

            self.progress.trained(line)
            if not self._spec.dp_epsilon:  # whose losses are mostly noise
                self._watch.see(self._typical([answer.measurement.loss for answer in answers]))

    async def _gather(self) -> None:
        """Begin with every client, so that the order in which they start changes nothing.

        A run that resumes, or that was given --min-clients, waits only so long for absent ones.
        """
        roster, local = self.roster, self.folder.local
        fewest = self._spec.num_clients
        if self._ledger.rounds or local.min_clients:
            fewest = self._quorum.present
        deadline = None
        while len(roster.present) < self._spec.num_clients:
            self._say_who_is_missing()
            if len(roster.present) >= fewest:
                deadline = deadline or time.monotonic() + local.join_wait
            left = deadline - time.monotonic() if deadline else None
            if left is not None and left <= 0:
                if roster.seated.keys() - {roster.evaluator_place} <= roster.present:
                    return
                left = None  # for one that is loading or catching up, however long that takes
            await roster.change(left)

    def _say_who_is_missing(self) -> None:
        clients, present = self._spec.num_clients, self.roster.present
        missing = (place for place in range(clients) if place not in present)
        if count := clients - len(present):
            self.progress.missing(list(islice(missing, 8)), count)

    async def _collect(self, instruction: Instruction) -> list[Answer]:
        if not (answers := await self._collection.run(instruction, self._say_who_is_missing)):
            round = instruction.base_round + 1
            raise self._watch.error(f"every client's loss in round {round} is not finite")
        for answer in answers:
            self._passes += answer.measurement.forward_passes
            self._cut += answer.measurement.cut
            if self._spec.method in FIRST_ORDER:
                self.roster.traffic.up += answer.measurement.weight_bytes
                self.roster.traffic.down += answer.measurement.weight_bytes
        return answers

    async def _learning_rate(self) -> float:
        spec = self.folder.spec
        if spec.lr is not None:
            return spec.lr
        self.progress.waiting("Calibrating the learning rate")
        answers = await self._collect(Instruction(kind=Instruction.CALIBRATE))
        curvature = self._typical([answer.measurement.steps[0].slopes[0] for answer in answers])
        if curvature <= 0:
            raise InputError(
                "the loss does not change along any direction; see --trainable and --mu"
            )
        lr = rge.learning_rate(curvature, spec)
        self.folder.settle(lr=lr)
        log.info("Calibrated --lr=%g, from a curvature of %.3g", lr, curvature)
        return lr

    def _typical(self, values: list[float]) -> float:
        """A run that guards its slopes against faulty clients guards its other figures too."""
        return fmean(values) if self._spec.aggregation == "mean" else median(values)

    def _line(self, number: int, answers: list[Answer], start: float, origin: float) -> Line:
        now = time.perf_counter()
        line = {
            "event": "round",
            "round": number,
            "loss": fmean(answer.measurement.loss for answer in answers),
            "seconds": round(now - start, 6),
            "clients": [answer.measurement.place for answer in answers],
            "client_seconds": [float(f"{answer.seconds:.3g}") for answer in answers],
            "train_seconds": round(now - origin, 6),
            "forward_passes": round(self._passes),
            "bytes_up": self.roster.traffic.up,
            "bytes_down": self.roster.traffic.down,
        }
        if self._spec.aggregation_mode == "async":
            line["staleness"] = [number - answer.round for answer in answers]
        if number == 1 and self._spec.lr is None:
            line["calibrated"] = True
        if self._cut:
            line["cut"] = self._cut
        agreed = next((a.peer.sketch for a in answers if a.peer.round == number - 1), ())
        if self._evaluation.is_checkpoint(number - 1) and agreed and np.isfinite(agreed).all():
            line["base_sketch"] = agreed  # for an evaluator that comes to it later
        return line

    async def _train_and_wait_for_scores(self) -> None:
        if self.needs_clients:
            await self._train()
        if self._evaluation.unfinished:
            evaluation, wait = self._evaluation, self.folder.local.eval_wait
            if await race(evaluation.caught_up(), evaluation.evaluator_absent_for(wait)) == 1:
                log.warning("No evaluator came within %g s; `zo-fed score` scores any round.", wait)
