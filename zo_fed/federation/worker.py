"""A replica with its data, which does as instructions say: it measures, scores, or does both."""

import logging
from collections.abc import Sequence

import numpy as np

from zo_fed.config.options import Local, Spec
from zo_fed.engine.hardware import choose_hardware
from zo_fed.engine.sketch import sketch
from zo_fed.federation.client import measure
from zo_fed.federation.evaluator import score
from zo_fed.federation.replica import Replica
from zo_fed.protocol import SKETCH_SIZE, Instruction, Ready, Reply
from zo_fed.tasks.shares import Shares
from zo_fed.tasks.splits import validation_batches

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, spec: Spec, local: Local, place: int, sharing: int, *, measures: bool, scores: bool
    ) -> None:
        hardware = choose_hardware(spec.model_dtype, local, place, sharing)
        self.replica = Replica(spec, hardware)
        folder, tokenizer = local.data_dir, self.replica.learner.tokenizer
        self._shares, self._measures = Shares(spec, folder, tokenizer), measures
        self._validation = list(validation_batches(spec, folder, tokenizer)) if scores else []
        log.info("Loaded, on %s", hardware.device)

    def ready(self, places: Sequence[int]) -> Ready:
        """Open the data of those of these places that are clients', and account for it."""
        spec = self.replica.spec
        ready = Ready(fingerprint=self.replica.fingerprint, round=self.replica.round)
        for place in (place for place in places if place < spec.num_clients and self._measures):
            split, indices = self._shares.of(place)
            split.check(indices)
            if spec.data_mode != "own":
                ready.data_digest, ready.labels[:] = split.digest, split.label_names
                share = ready.shares.add(examples=len(indices))
                if split.labels is not None:
                    counts = np.bincount(split.labels[indices], minlength=len(ready.labels))
                    share.of_each_label[:] = counts.tolist()
                continue
            log.info("Client %d trains on all %s of its own examples", place, f"{len(indices):,}")
            if spec.weighting == "examples":
                ready.shares.add(examples=len(indices))
        log.info("Ready")
        return ready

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
