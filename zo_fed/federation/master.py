"""The master: samples clients, aggregates their slopes and keeps the ledger. It holds no model."""

import asyncio
import logging
import math
import time
from statistics import fmean

import numpy as np

from zo_fed.errors import InputError, RunError
from zo_fed.federation.divergence import DivergenceWatch
from zo_fed.federation.folder import RunFolder
from zo_fed.federation.ledger import score_line
from zo_fed.federation.race import race
from zo_fed.federation.roster import Roster
from zo_fed.protocol import Entry, Goodbye, Instruction, Measurement, Step
from zo_fed.report.progress import Progress
from zo_fed.zo import rge
from zo_fed.zo.addresses import choose
from zo_fed.zo.methods import METHODS

log = logging.getLogger(__name__)


class Master:
    """With `lockstep`, each evaluation ends before the next round: one replica serves both."""

    def __init__(self, folder: RunFolder, progress: Progress, *, lockstep: bool = False) -> None:
        self.folder, self.roster = folder, Roster(folder, progress.waiting)
        self._spec, self._ledger = folder.spec, folder.ledger
        self._progress, self._lockstep = progress, lockstep
        self._method, self._watch = METHODS[folder.spec.method], DivergenceWatch(folder.ledger)
        self._passes = folder.totals(self._ledger.rounds)["forward_passes"]
        self._unscored: asyncio.Queue[int] = asyncio.Queue()
        scored = {line["round"] for line in self._ledger.scores()} if self._ledger.rounds else set()
        for round in range(self._ledger.rounds + 1):
            if self._is_checkpoint(round) and round not in scored:
                self._unscored.put_nowait(round)
        self.needs_clients = self._ledger.rounds < self._spec.iterations
        self.needs_evaluator = bool(self._spec.eval_iterations) and (
            self.needs_clients or not self._unscored.empty()
        )

    async def run(self) -> None:
        try:
            await race(self._train_and_wait_for_scores(), self._evaluate())
        except BaseException as error:
            reason = str(error) if isinstance(error, RunError) else "the master was stopped"
            self.roster.dismiss(Goodbye(cause=Goodbye.STOPPED, reason=reason))
            raise
        self.roster.dismiss(Goodbye(cause=Goodbye.FINISHED))

    async def _train(self) -> None:
        spec = self._spec
        await self.roster.gathered(range(spec.num_clients))
        origin = None
        for round in range(self._ledger.rounds + 1, spec.iterations + 1):
            if self._lockstep:
                await self._unscored.join()
            start = time.perf_counter()
            origin = origin or start - self.folder.totals(round - 1)["train_seconds"]

            clients = choose(spec.num_sample_clients, spec.num_clients, spec.seed, "clients", round)
            lr = await self._learning_rate(clients) * self._method.schedule(round)
            measurements = await self._collect(clients, Instruction(base_round=round - 1, lr=lr))
            entry = Entry(round=round, lr=lr, steps=self._aggregate(measurements))
            self._store(entry, clients, measurements, start, origin)
            self.roster.announce()

            if self._is_checkpoint(round):
                self._unscored.put_nowait(round)

    async def _learning_rate(self, clients: list[int]) -> float:
        spec = self.folder.spec
        if spec.lr is not None:
            return spec.lr
        self._progress.waiting("Calibrating the learning rate")
        measurements = await self._collect(clients, Instruction(kind=Instruction.CALIBRATE))
        curvature = fmean(measurement.steps[0].slopes[0] for measurement in measurements)
        if curvature <= 0:
            raise InputError(
                "the loss does not change along any direction; see --trainable and --mu"
            )
        lr = rge.learning_rate(curvature, spec.num_pert, spec.momentum)
        self.folder.settle(lr=lr)
        log.info("Calibrated --lr=%g, from a curvature of %.3g", lr, curvature)
        return lr

    async def _collect(self, clients: list[int], instruction: Instruction) -> list[Measurement]:
        measurements = await self.roster.measure(clients, instruction)
        for client, measured in zip(clients, measurements, strict=True):
            scalars = [value for step in measured.steps for value in step.slopes]
            if not np.isfinite([*scalars, measured.loss, measured.forward_passes]).all():
                round = instruction.base_round + 1
                raise self._watch.error(f"client {client}'s loss in round {round} is not finite")
            self._passes += measured.forward_passes
        return measurements

    def _aggregate(self, measurements: list[Measurement]) -> list[Step]:
        steps = zip(*(measurement.steps for measurement in measurements), strict=True)
        reports = (np.array([list(own.slopes) for own in step]) for step in steps)
        return [Step(slopes=self._method.aggregate(step).tolist()) for step in reports]

    def _store(
        self,
        entry: Entry,
        clients: list[int],
        measurements: list[Measurement],
        start: float,
        origin: float,
    ) -> None:
        now = time.perf_counter()
        loss = fmean(measurement.loss for measurement in measurements)
        line = {
            "event": "round",
            "round": entry.round,
            "loss": loss,
            "seconds": round(now - start, 6),
            "clients": clients,
            "train_seconds": round(now - origin, 6),
            "forward_passes": round(self._passes),
            "bytes_up": self.roster.traffic.up,
            "bytes_down": self.roster.traffic.down,
        }
        self.folder.add_round(entry, line)
        self._progress.trained(line)
        self._watch.see(loss)

    async def _evaluate(self) -> None:
        while True:
            round = await self._unscored.get()
            score = await self.roster.score(round)
            if not math.isfinite(score.loss + score.accuracy):
                raise self._watch.error(f"the validation loss after round {round} is not finite")
            line = score_line(round, score)
            line["forward_passes"] = self.folder.totals(round)["forward_passes"]
            self.folder.add_score(line)
            self._progress.scored(line)
            self._unscored.task_done()

    async def _train_and_wait_for_scores(self) -> None:
        if self.needs_clients:
            await self._train()
        if self.needs_evaluator:
            wait = self.folder.local.eval_wait
            if await race(self._unscored.join(), self.roster.evaluator_absent_for(wait)) == 1:
                log.warning("No evaluator came within %g s; `zo-fed score` scores any round.", wait)

    def _is_checkpoint(self, round: int) -> bool:
        every = self._spec.eval_iterations
        return bool(every) and (round % every == 0 or round == self._spec.iterations)
