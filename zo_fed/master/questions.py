"""Put a question to the clients: whom to wait for, and how their answers are opened."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from zo_fed.master.collector import Answer, Collector
from zo_fed.master.drift import DriftCheck
from zo_fed.master.roster import Roster
from zo_fed.master.rounds import Policy
from zo_fed.master.secure_sum import LostCohort, SecureSum
from zo_fed.methods.method import Method
from zo_fed.protocol import Instruction
from zo_fed.report.progress import Progress
from zo_fed.store.folder import RunFolder

log = logging.getLogger(__name__)


class Questions:
    def __init__(
        self,
        folder: RunFolder,
        method: Method,
        roster: Roster,
        drift: DriftCheck,
        progress: Progress,
    ) -> None:
        self._folder, self._roster, self._progress = folder, roster, progress
        self._collector = Collector(folder, roster, drift, self.say_who_is_missing)
        self._secure_sum = SecureSum(method, roster, folder.local.round_timeout)

    async def ask(self, instruction: Instruction) -> list[Answer]:
        """The clients that its round samples, or their stand-ins."""
        while True:
            answers = await self._collector.collect(
                instruction, lambda: self.policy(instruction.kind)
            )
            with suppress(LostCohort):
                return await self._opened(answers)
            log.info("A client was lost before it sent its masked report, so all are asked again")

    async def ask_all(self, instruction: Instruction, ids: list[int]) -> list[Answer]:
        """With secure aggregation, it raises `LostCohort` unless all of them answer."""
        spec, timeout = self._folder.spec, self._folder.local.round_timeout
        policy = replace(Policy.synchronous(len(ids), 1, 1, timeout), stand_in_up_to=0)
        answers = await self._collector.collect(instruction, lambda: policy, ids)
        if spec.secure_aggregation and len(answers) < len(ids):
            raise LostCohort
        return await self._opened(answers)

    def policy(self, kind: Instruction.Kind) -> Policy:
        spec, local, members = self._folder.spec, self._folder.local, self._roster.members
        sampled = max(spec.fewest_reports, min(spec.num_sample_clients, members))
        fewest = local.min_clients and min(local.min_clients, members)
        if kind == Instruction.CHECK:
            return Policy.synchronous(sampled, 1, 1, local.round_timeout)
        policy = Policy.synchronous(sampled, spec.fewest_reports, fewest, local.round_timeout)
        if spec.aggregation_mode == "async" and kind == Instruction.MEASURE:
            return policy.asynchronous(min(spec.commit_replies or 1, sampled))
        return policy.with_fewest_stand_ins(fewest) if spec.dp_epsilon else policy

    def say_who_is_missing(self) -> None:
        if count := self._roster.members - len(self._roster.present):
            self._progress.missing(list(islice(self._roster.missing(), 8)), count)
        elif self._roster.members < (needed := self._folder.spec.fewest_reports):
            self._progress.waiting(f"Waiting for a new client, as a round needs {needed}")

    async def _opened(self, answers: list[Answer]) -> list[Answer]:
        if self._folder.spec.secure_aggregation and answers[0].asked.kind != Instruction.CHECK:
            return await self._secure_sum.open(answers)
        return answers
