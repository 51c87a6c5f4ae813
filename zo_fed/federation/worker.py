"""A replica with its data, which does as instructions say: it measures, scores, or does both."""

import logging

from zo_fed.config.options import Local, Spec
from zo_fed.engine.hardware import choose_hardware
from zo_fed.engine.sketch import sketch
from zo_fed.federation.client import measure
from zo_fed.federation.evaluator import score
from zo_fed.federation.replica import Replica
from zo_fed.protocol import SKETCH_SIZE, Instruction, Reply
from zo_fed.tasks.batches import Shares, validation_batches

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, spec: Spec, local: Local, place: int, sharing: int, *, measures: bool, scores: bool
    ) -> None:
        hardware = choose_hardware(spec.model_dtype, local, place, sharing)
        self.replica = Replica(spec, hardware)
        folder, tokenizer = local.data_dir, self.replica.tokenizer
        if measures:
            self._shares = Shares(spec, folder, tokenizer)
        if scores:
            self._validation = list(validation_batches(spec, folder, tokenizer))
        log.info("Ready, on %s", hardware.device)

    def follow(self, instruction: Instruction) -> Reply:
        replica, round = self.replica, instruction.base_round
        reply = Reply(base_round=round)
        if instruction.kind == Instruction.CATCH_UP:
            replica.take(instruction.entries)
            return reply
        replica.apply(instruction.entries)
        reply.sketch.extend(sketch(replica.trained, round, SKETCH_SIZE))
        if instruction.kind == Instruction.SCORE:
            log.debug("Scoring round %d", round)
            reply.score.CopyFrom(score(replica, self._validation))
        elif instruction.kind != Instruction.FOLLOW:
            log.debug("Measuring for round %d", round + 1)
            reply.measurements.extend(measure(replica, self._shares, instruction))
        return reply
