"""A participant's side of the protocol, over any number of streams. It imports torch on demand."""

from __future__ import annotations

import gc
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from zo_fed.config.local import Local
from zo_fed.config.section import state_folder
from zo_fed.config.spec import Given, Spec
from zo_fed.engine.process_group import ProcessGroup
from zo_fed.errors import InputError, RunError, printable
from zo_fed.methods.options import BUDGETS
from zo_fed.participant.budget import check_own_budget
from zo_fed.participant.secure_client import SecureClients
from zo_fed.protocol import Down, Goodbye, Hello, Instruction, Ready, Reply, Up, Welcome
from zo_fed.protocol.instructions import check_instruction, read_spec
from zo_fed.protocol.signed_keys import Credentials
from zo_fed.protocol.sums import EQUAL_WEIGHT
from zo_fed.report.waits import downloading, waiting
from zo_fed.tasks.options import is_custom

if TYPE_CHECKING:
    from zo_fed.participant.worker import Worker

log = logging.getLogger(__name__)

# What a master may change in a run when it starts again, without a participant loading anew.
_MAY_CHANGE = ("iterations", *BUDGETS, "lr", "fingerprint", "patience", "label")
# A client that joined before the run grew has the old values of these.
_SIZES = ("num_clients", "num_sample_clients")


@dataclass
class Participant:
    given: Given
    local: Local
    measures: bool
    scores: bool
    # Whether a round's other clients run on this machine too, and whether on the same --data-dir.
    shares_cores: bool = False
    shares_data_dir: bool = False
    on_first_welcome: Callable[[str], None] = lambda role: None
    # The simulation's participant has every id, and one of `zo-fed run` may have several.
    # Any other is told its one.
    ids: Sequence[int] = ()
    group: ProcessGroup = field(default_factory=ProcessGroup)
    # Only secure aggregation asks for them.
    credentials: Callable[[], Credentials | None] = lambda: None
    # The last words of the current stream.
    goodbye: Goodbye | None = field(default=None, init=False)
    worker: Worker | None = field(default=None, init=False)
    _spec: Spec | None = field(default=None, init=False)
    _rebuilt: bool = field(default=False, init=False)
    _secure: SecureClients | None = field(default=None, init=False)
    # The wait for a catch-up, which lasts for many instructions.
    _catching_up: ExitStack | None = field(default=None, init=False)

    def hello(self) -> Up:
        """Begin a stream."""
        self.goodbye = None
        role = Hello.CLIENT if self.measures else Hello.EVALUATOR
        hello = Hello(
            role=role, options=json.dumps(self.given.values), idle_options=self.given.idle
        )
        if isinstance(self.ids, range) and len(self.ids) > 1:
            hello.served.first, hello.served.stop = self.ids.start, self.ids.stop
            hello.served.step = self.ids.step
        elif self.local.client_id is not None:
            hello.pinned_id = self.local.client_id
        elif self.ids:
            hello.former_id = self.ids[0]
        return Up(hello=hello)

    def assist(self) -> None:
        """For the whole run, do what the leader of this client's processes does."""
        while not (self.goodbye and self.goodbye.cause == Goodbye.FINISHED):
            self.handle(Down())

    def handle(self, received: Down) -> Up | None:
        message = self.group.agreed(lambda: received)
        match message.WhichOneof("kind"):
            case "welcome":
                self._end_catch_up()
                with waiting("Loading the model and the data", downloading):
                    return Up(
                        ready=self._with_keys(self._prepare(message.welcome), message.welcome)
                    )
            case "instruction":
                return Up(reply=self._guarded(self._obey(message.instruction), message.instruction))
            case "goodbye":
                self._leave(message.goodbye)
        return None

    def close(self) -> None:
        self._end_catch_up()
        if self.worker:
            self.worker.close()
        self.worker = None

    def _prepare(self, welcome: Welcome) -> Ready:
        spec = self._accepted(welcome)
        if len(self.ids) <= 1:
            self.ids = [welcome.client_id]
        if self._spec is None:
            self.on_first_welcome(f"client-{welcome.client_id}" if self.measures else "evaluator")
        else:
            self._rejoin(self._spec, spec)
        self._spec = spec
        if spec.lacks_labels:  # so there is no task to load yet
            return Ready()
        if self.worker is None:
            from zo_fed.engine.hardware import choose_hardware
            from zo_fed.participant.worker import Worker

            sharing = spec.num_sample_clients if self.shares_cores else 1
            if isinstance(self.ids, range):
                sharing = min(sharing, self.ids.step)
            hardware = choose_hardware(
                spec.model_dtype, self.local, welcome.client_id, sharing, self.group
            )
            self.worker = Worker(
                spec, self.local, hardware, scores=self.scores, serves_all=self.shares_data_dir
            )
        ready = self.worker.ready(
            spec, self._client_ids(spec), self.given, welcome.run, restores=not self._rebuilt
        )
        ready.rebuilt, self._rebuilt = self._rebuilt, False
        return ready

    def _client_ids(self, spec: Spec) -> list[int]:
        return [id for id in self.ids if id < spec.num_clients and self.measures]

    def _with_keys(self, ready: Ready, welcome: Welcome) -> Ready:
        """With secure aggregation, each client has a new key in each stream."""
        spec, self._secure = self._spec, None
        if spec and spec.secure_aggregation and self.group.leads:
            if (credentials := self.credentials()) is None:
                raise InputError("--secure-aggregation needs TLS; leave out --insecure")
            records = (self.local.output_dir or state_folder()) / "cohorts"
            self._secure = SecureClients(credentials, welcome.run, self._client_ids(spec), records)
            ready.keys.extend(client.signed_key for client in self._secure.by_id.values())
            log.info("Joining run %08x, with secure aggregation", welcome.run)
        return ready

    def _guarded(self, reply: Reply, asked: Instruction) -> Reply:
        """With secure aggregation, no measurement leaves here as it is."""
        spec, worker = self._spec, self.worker
        if not (spec and self._secure) or asked.kind in (Instruction.MASK, Instruction.CHECK):
            return reply
        # A master that gave one client other weights or options could make the others' reports 0.
        options = spec.values() | dict.fromkeys((*_MAY_CHANGE, *_SIZES, "large_model"))
        state = json.dumps(options).encode() + (worker.history.digest() if worker else b"")
        for own in reply.measurements:
            if client := self._secure.by_id.get(own.client_id):
                weight = 1
                if worker and asked.kind == Instruction.MEASURE:
                    by_size = spec.weighting == "examples"
                    weight = worker.examples(own.client_id) if by_size else EQUAL_WEIGHT
                own.CopyFrom(client.withhold(own, asked, weight, state, spec.num_clients))
        return reply

    def _accepted(self, welcome: Welcome) -> Spec:
        """The master has checked most of this, if it is honest."""
        spec = read_spec(welcome.spec)
        if conflict := spec.conflict_with_participant(self.given):
            raise InputError(printable(conflict))
        if self.measures:
            check_own_budget(self.given, spec)
        if (welcome.client_id < spec.num_clients) != self.measures and not self.ids[1:]:
            raise RunError("the master gave this participant another role's id")
        chosen = self.shares_data_dir or self.local.data_dir or "dataset" in self.given.values
        if is_custom(spec.dataset) and spec.dataset != "custom" and not chosen:
            raise InputError(
                f"the master asks for the Hub's data set {spec.dataset}. To agree, give this "
                f"process --dataset={spec.dataset}; or give it its own --data-dir"
            )
        spec.check_with(self.local)
        own_copy = self.given.values.get("large_model", spec.large_model)
        return spec.model_copy(update={"large_model": own_copy})

    def _rejoin(self, old: Spec, new: Spec) -> None:
        """Until the first round, a master may come back with any run."""
        if self.worker is None:
            return
        free = dict.fromkeys((*_MAY_CHANGE, *old.grown(new.num_clients)))
        before, now = old.values() | free, new.values() | free
        if self.worker.replica.round:
            if conflict := Given(before).conflict(now, free=("template_date",)):
                raise RunError(f"the master came back with another run: {printable(conflict)}")
        elif not new.fingerprint:
            before = {}  # a model or a file may have been replaced under its old name
        if before != now:
            log.info("The master has started anew, so the model and the data are loaded again")
            self._drop_worker()
        log.info("Joined the run again")

    def _obey(self, instruction: Instruction) -> Reply:
        if (spec := self._spec) is None or not (self.worker or spec.lacks_labels):
            raise RunError("the master sent an instruction before its welcome")
        check_instruction(spec, self.ids, self.worker.round if self.worker else 0, instruction)
        ids = instruction.client_ids
        if instruction.kind == Instruction.MASK:
            masked = self._secure.mask(instruction) if self._secure else []
            return Reply(base_round=instruction.base_round, measurements=masked)
        if self.worker is None:
            from zo_fed.participant.labels import list_labels

            found = list_labels(spec, self.local.data_dir, ids, serves_all=self.shares_data_dir)
            return Reply(measurements=found)
        replica = self.worker.replica
        if len(instruction.entries) > 1 and self._catching_up is None:
            self._catching_up = ExitStack()
            wait = waiting("Catching up", lambda: f"round {replica.round:,}")
            self._catching_up.enter_context(wait)
        self.worker.apply_entries(instruction)
        if instruction.kind == Instruction.CATCH_UP:
            return Reply(base_round=instruction.base_round)
        self._end_catch_up()
        return self.worker.answer(instruction)

    def _end_catch_up(self) -> None:
        if self._catching_up:
            self._catching_up.close()
        self._catching_up = None

    def _drop_worker(self) -> None:
        self.close()
        gc.collect()  # a model is full of cycles, and two may not fit

    def _leave(self, goodbye: Goodbye) -> None:
        self.goodbye = Goodbye(cause=goodbye.cause, reason=printable(goodbye.reason))
        match goodbye.cause:
            case Goodbye.FINISHED:
                log.info("The run has finished")
                if self.worker:
                    self.worker.discard_snapshot()
                    for budget in self.worker.budgets.values():
                        budget.report()
            case Goodbye.REFUSED:
                raise InputError(f"refused by the master: {self.goodbye.reason}")
            case Goodbye.STOPPED:
                raise RunError(f"the run stopped: {self.goodbye.reason}")
            case Goodbye.REBUILD | Goodbye.REWIND if self.worker:
                level = logging.WARNING if goodbye.cause == Goodbye.REBUILD else logging.INFO
                log.log(level, "Rebuilding a replica from the ledger: %s", self.goodbye.reason)
                self.worker.discard_snapshot()
                self._drop_worker()
                self._rebuilt = True
