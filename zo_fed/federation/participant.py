"""A participant's side of the protocol: one replica that measures, scores, or does both."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from zo_fed.config.options import Local, Spec
from zo_fed.engine.hardware import choose_hardware
from zo_fed.errors import InputError, RunError
from zo_fed.federation.client import measure
from zo_fed.federation.evaluator import score
from zo_fed.federation.replica import Replica
from zo_fed.protocol import Down, Entry, Goodbye, Hello, Instruction, Ready, Reply, Up, Welcome
from zo_fed.tasks.batches import Shares, validation_batches

log = logging.getLogger(__name__)


@dataclass
class Participant:
    given: Spec  # only the options that this process was given are set
    local: Local
    measures: bool
    scores: bool
    # Whether a round's other clients run on this machine too.
    shares_cores: bool = False
    on_welcome: Callable[[str], None] = lambda role: None
    finished: bool = field(default=False, init=False)
    _pending: list[Entry] = field(default_factory=list, init=False)

    def hello(self) -> Up:
        role = Hello.CLIENT if self.measures else Hello.EVALUATOR
        return Up(hello=Hello(role=role, options=json.dumps(self.given.given())))

    def handle(self, message: Down) -> Up | None:
        match message.WhichOneof("kind"):
            case "welcome":
                return Up(ready=self._load(message.welcome))
            case "entries":
                self._pending += message.entries.entries
                if not message.entries.more:
                    self.replica.apply(self._pending)
                    self._pending.clear()
            case "instruction":
                return Up(reply=self._follow(message.instruction))
            case "goodbye":
                self._leave(message.goodbye)
        return None

    def _load(self, welcome: Welcome) -> Ready:
        spec = Spec.model_validate_json(welcome.spec)
        if "large_model" in self.given.model_fields_set:
            spec = spec.model_copy(update={"large_model": self.given.large_model})
        self.on_welcome(f"client-{welcome.place}" if self.measures else "evaluator")
        log.info("Loading %s", spec.large_model)

        sharing = spec.num_sample_clients if self.shares_cores else 1
        hardware = choose_hardware(spec.model_dtype, self.local, welcome.place, sharing)
        self.replica = Replica(spec, hardware)
        folder, tokenizer = self.local.data_dir, self.replica.tokenizer
        if self.measures:
            self._shares = Shares(spec, folder, tokenizer)
        if self.scores:
            self._validation = list(validation_batches(spec, folder, tokenizer))
        log.info("Ready, on %s", hardware.device)
        return Ready(fingerprint=self.replica.fingerprint, model=spec.large_model)

    def _follow(self, instruction: Instruction) -> Reply:
        round = instruction.base_round
        assert self.replica.round == round
        if instruction.kind == Instruction.SCORE:
            log.debug("Scoring round %d", round)
            return Reply(base_round=round, score=score(self.replica, self._validation))
        log.debug("Measuring for round %d", round + 1)
        return Reply(
            base_round=round, measurements=measure(self.replica, self._shares, instruction)
        )

    def _leave(self, goodbye: Goodbye) -> None:
        if goodbye.cause == Goodbye.REFUSED:
            raise InputError(f"refused by the master: {goodbye.reason}")
        if goodbye.cause != Goodbye.FINISHED:
            raise RunError(f"the run stopped: {goodbye.reason}")
        log.info("The run has finished")
        self.finished = True
