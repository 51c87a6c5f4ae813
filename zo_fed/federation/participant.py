"""A participant's side of the protocol, over any number of streams. It imports torch on demand."""

from __future__ import annotations

import gc
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from zo_fed.config.options import Local, Spec
from zo_fed.engine.team import Team
from zo_fed.errors import InputError, RunError
from zo_fed.federation.budget import check_insisted
from zo_fed.federation.checks import check_instruction, contradiction, printable, read_spec
from zo_fed.protocol import Down, Goodbye, Hello, Instruction, Ready, Reply, Up, Welcome
from zo_fed.report.waits import downloading, waiting

if TYPE_CHECKING:
    from zo_fed.federation.worker import Worker

log = logging.getLogger(__name__)

# What a master may change in a run when it starts again.
_MAY_CHANGE = ("iterations", "lr", "fingerprint")


@dataclass
class Participant:
    given: Spec  # only the options that this process was given are set
    local: Local
    measures: bool
    scores: bool
    # Whether a round's other clients run on this machine too.
    shares_cores: bool = False
    on_first_welcome: Callable[[str], None] = lambda role: None
    # The last words of the current stream.
    goodbye: Goodbye | None = field(default=None, init=False)
    # The simulation's participant holds every place. Any other is told its one.
    places: Sequence[int] = ()
    team: Team = field(default_factory=Team)
    worker: Worker | None = field(default=None, init=False)
    _spec: Spec | None = field(default=None, init=False)
    # The wait for a catch-up, which lasts for many instructions.
    _catching_up: ExitStack | None = field(default=None, init=False)

    def hello(self) -> Up:
        """Begin a stream."""
        self.goodbye = None
        role = Hello.CLIENT if self.measures else Hello.EVALUATOR
        hello = Hello(role=role, options=json.dumps(self.given.given()))
        if self.local.client_id is not None:
            hello.pinned_place = self.local.client_id
        elif self.places:
            hello.former_place = self.places[0]
        return Up(hello=hello)

    def assist(self) -> None:
        """For the whole run, do what the leader of this process's team does."""
        while not (self.goodbye and self.goodbye.cause == Goodbye.FINISHED):
            self.handle(Down())

    def handle(self, received: Down) -> Up | None:
        message = self.team.agreed(lambda: received)
        match message.WhichOneof("kind"):
            case "welcome":
                self._end_catch_up()
                with waiting("Loading the model and the data", downloading):
                    return Up(ready=self._prepare(message.welcome))
            case "instruction":
                return Up(reply=self._follow(message.instruction))
            case "goodbye":
                self._leave(message.goodbye)
        return None

    def close(self) -> None:
        self._end_catch_up()
        if self.worker:
            self.worker.close()
        self.worker = None

    def _prepare(self, welcome: Welcome) -> Ready:
        spec = read_spec(welcome.spec)
        # The master has checked these, if it is honest.
        if conflict := contradiction(spec, self.given.given()):
            raise InputError(printable(conflict))
        if self.measures:
            check_insisted(self.given, spec)
        if (welcome.place < spec.num_clients) != self.measures and not self.places[1:]:
            raise RunError("the master gave this participant another role's place")
        self.local.check(spec)
        if "large_model" in self.given.model_fields_set:
            spec = spec.model_copy(update={"large_model": self.given.large_model})
        if len(self.places) <= 1:
            self.places = [welcome.place]
        rebuilt = self._spec is not None and self.worker is None
        if self._spec is None:
            self.on_first_welcome(f"client-{welcome.place}" if self.measures else "evaluator")
        elif conflict := spec.conflict(self._spec.model_dump(mode="json"), free=_MAY_CHANGE):
            raise RunError(f"the master came back with another run: {printable(conflict)}")
        else:
            log.info("Joined the run again")
        self._spec = spec

        if self.worker is None:
            from zo_fed.engine.hardware import choose_hardware
            from zo_fed.federation.worker import Worker

            sharing = spec.num_sample_clients if self.shares_cores else 1
            hardware = choose_hardware(
                spec.model_dtype, self.local, welcome.place, sharing, self.team
            )
            self.worker = Worker(spec, self.local, hardware, scores=self.scores)
        clients = [place for place in self.places if place < spec.num_clients and self.measures]
        ready = self.worker.ready(clients, self.given, welcome.run)
        ready.rebuilt = rebuilt
        return ready

    def _follow(self, instruction: Instruction) -> Reply:
        if self.worker is None:
            raise RunError("the master sent an instruction before its welcome")
        replica = self.worker.replica
        check_instruction(replica.spec, self.places, replica.round, instruction)
        if len(instruction.entries) > 1 and self._catching_up is None:
            self._catching_up = ExitStack()
            wait = waiting("Catching up", lambda: f"round {replica.round:,}")
            self._catching_up.enter_context(wait)
        self.worker.take(instruction)
        if instruction.kind == Instruction.CATCH_UP:
            return Reply(base_round=instruction.base_round)
        self._end_catch_up()
        return self.worker.follow(instruction)

    def _end_catch_up(self) -> None:
        if self._catching_up:
            self._catching_up.close()
        self._catching_up = None

    def _leave(self, goodbye: Goodbye) -> None:
        self.goodbye = Goodbye(cause=goodbye.cause, reason=printable(goodbye.reason))
        match goodbye.cause:
            case Goodbye.FINISHED:
                log.info("The run has finished")
                for budget in self.worker.budgets.values() if self.worker else ():
                    budget.report()
            case Goodbye.REFUSED:
                raise InputError(f"refused by the master: {self.goodbye.reason}")
            case Goodbye.STOPPED:
                raise RunError(f"the run stopped: {self.goodbye.reason}")
            case Goodbye.REBUILD:
                log.warning("Rebuilding a replica from the ledger: %s", self.goodbye.reason)
                self.close()
                gc.collect()  # a model is full of cycles, and two may not fit
