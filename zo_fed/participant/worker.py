"""A replica with its data, which does as instructions say: it measures, scores, or does both."""

import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from zo_fed.config.local import Local
from zo_fed.config.plugins import plugin_pins
from zo_fed.config.spec import Given, Spec
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.quantized import FORMATS
from zo_fed.engine.storage import linear_matrices
from zo_fed.errors import InputError, RunError
from zo_fed.methods import calibration
from zo_fed.methods.method import Plan, Report, WeightMethod
from zo_fed.participant.budget import Budget
from zo_fed.participant.client import Client, NotFinite, SharedPasses, Workspace
from zo_fed.participant.evaluator import Evaluator, score
from zo_fed.participant.memory import ClientMemory
from zo_fed.participant.own_pin import OwnPin
from zo_fed.participant.private_client import PrivateClient
from zo_fed.participant.replica import Replica
from zo_fed.participant.snapshots import Snapshots
from zo_fed.participant.weight_averaging import WeightAveraging
from zo_fed.protocol import Entry, Instruction, Measurement, Ready, Reply
from zo_fed.protocol.encoding import encode_row, plan_of
from zo_fed.protocol.replies import SCORING
from zo_fed.protocol.scores import NOT_MEANS, by_class
from zo_fed.report.progress import figures_of
from zo_fed.stages.options import CompressionOptions
from zo_fed.store.files import append
from zo_fed.store.folder import SNAPSHOTS
from zo_fed.store.ledger import Ledger, score_line
from zo_fed.store.pins import SET_ASIDE, TRAINING_DATA, VALIDATION_DATA
from zo_fed.tasks.batches import Batch, Pairs
from zo_fed.tasks.shares import Shares
from zo_fed.tasks.splits import validation_batches
from zo_fed.zo.sketches import Sketch
from zo_fed.zo.terms import Directions, Family

log = logging.getLogger(__name__)

# With fused kernels, a sketch takes as many launches as the rest of a round.
_SKETCHED_EVERY = 32


class Worker:
    """With `serves_all`, every client of the run reads this process's --data-dir."""

    def __init__(
        self, spec: Spec, local: Local, hardware: Hardware, *, scores: bool, serves_all: bool
    ) -> None:
        self.replica = replica = Replica(spec, hardware, private=bool(spec.dp_epsilon))
        self._local, self._group, learner = local, hardware.group, replica.learner
        shares = Shares(
            spec, local.data_dir, learner.tokenizer, learner.kind, serves_all=serves_all
        )
        self._workspace = Workspace.of(spec, replica, shares)
        self._averaging = None
        _check_quantization_has_effect(replica, self._workspace.method.family())
        if isinstance(self._workspace.method, WeightMethod):
            if not (serves_all and local.output_dir):
                raise RunError("the master asks for a method that runs only in the simulation")
            self._averaging = WeightAveraging(self._workspace, local.output_dir)
        self._engine = learner.start_engine()
        self._pins = learner.pins | plugin_pins(spec.values())
        self._evaluator = Evaluator(replica, shares.data(local.data_dir)) if scores else None
        self._pins |= self._evaluator.pins if self._evaluator else {}
        self.round = self._checksum = 0  # of the last entry taken
        # Of every entry taken, for secure aggregation.
        self.history = hashlib.sha256()
        self._own_validation: dict[int, list[Batch | Pairs]] = {}
        self._memories: dict[int, ClientMemory] = {}
        # Where it serves all, the ids alone tell the clients apart, wherever their data are moved.
        self._site = None if serves_all else local.data_dir
        self._unkept: list[OwnPin] = []
        self._role = "evaluator" if scores else "clients"
        self._snapshots: Snapshots | None = None
        self.budgets: dict[int, Budget] = {}
        log.info("Loaded, on %s", hardware.device)

    def ready(
        self, spec: Spec, client_ids: Sequence[int], given: Given, run: int, *, restores: bool
    ) -> Ready:
        """Open these clients' data, and give the account of it that the run calls for."""
        workspace, folder = self._workspace, self._local.output_dir
        workspace.spec, workspace.method = spec, spec.new_method()  # its --iterations may be new
        # A replica that is restored would not know its history.
        if folder and self._group.size == 1 and not (self.round or spec.secure_aggregation):
            file = folder / SNAPSHOTS / f"{self._role}.safetensors"
            self._snapshots = Snapshots(file, self.replica, run)
            if restores and (last := self._snapshots.restore()):
                self._reach(last)
        ready = Ready(pins=self._pins, round=self.round, checksum=self._checksum)
        ready.general_engine = self._engine == "general"
        self.close()
        self._unkept = []
        for id in client_ids:
            split, indices = workspace.shares.of(id)
            split.check(indices)
            if len(set(self._group.gathered((repr(self._pins), split.digest)))) > 1:
                raise InputError("this client's processes differ in their model or their data")
            if id not in self._memories or self._memories[id].run != run:
                self._memories[id] = ClientMemory(folder and folder / f"memory/{id}.npz", run)
            if spec.data_mode == "own":
                log.info("Client %d trains on all %s of its own examples", id, f"{len(indices):,}")
            if spec.data_mode == "own" or spec.dp_epsilon:
                self._unkept.append(OwnPin(folder, (run, id, self._site), split.digest))
            if spec.eval_on == "clients":
                self._open_own_validation(id, ready)
            if spec.dp_epsilon:
                if self._group.leads:
                    self.budgets[id] = Budget(spec, given, self._local, run, id, len(indices))
            elif spec.data_mode != "own":
                ready.pins[TRAINING_DATA], ready.labels[:] = split.digest, split.label_names
                ready.pins[SET_ASIDE] = (
                    workspace.shares.data(self._local.data_dir).set_aside or "none"
                )
                share = ready.shares.add(examples=len(indices))
                if split.labels is not None:
                    counts = np.bincount(split.labels[indices], minlength=len(ready.labels))
                    share.of_each_label[:] = counts.tolist()
            elif spec.weighting == "examples" and not spec.secure_aggregation:
                ready.shares.add(examples=len(indices))
        log.info("Ready")
        return ready

    def apply_entries(self, instruction: Instruction) -> None:
        """They are written once no more follow."""
        timed: AbstractContextManager[None] = nullcontext()
        if instruction.entries:
            self._reach(last := instruction.entries[-1])
            for entry in instruction.entries if self._workspace.spec.secure_aggregation else ():
                self.history.update(entry.SerializeToString())
            while self._unkept and self._group.leads:
                self._unkept.pop().keep()
            timed = self._snapshots.applying(last) if self._snapshots else timed
        writer = self._averaging or self.replica
        with timed:
            writer.queue(instruction.entries)
        if instruction.kind != Instruction.CATCH_UP:
            writer.write()

    def discard_snapshot(self) -> None:
        if self._snapshots:
            self._snapshots.discard()

    def answer(self, instruction: Instruction) -> Reply:
        """Do as it says, once its entries are applied."""
        round = instruction.base_round
        reply = Reply(base_round=round, sketch=self._sketch(instruction))
        if instruction.kind in SCORING and self._evaluator:
            log.debug("Scoring round %d", round)
            reply.score.CopyFrom(self._evaluator.score(test=instruction.kind == Instruction.TEST))
        elif instruction.kind == Instruction.SCORE:
            reply.measurements.extend(map(self._score_own_rows, instruction.client_ids))
        elif instruction.kind != Instruction.FOLLOW:
            log.debug("Measuring for round %d", round + 1)
            reply.measurements.extend(self._measure(instruction))
        if self._averaging and instruction.kind in (Instruction.SCORE, Instruction.CHECK):
            assert self._local.output_dir
            with Ledger(self._local.output_dir) as ledger:
                self._averaging.keep(also=[ledger.best_round()])
        return reply

    def examples(self, client_id: int) -> int:
        return len(self._workspace.shares.of(client_id)[1])

    def close(self) -> None:
        """Let go of the privacy records."""
        while self.budgets:
            self.budgets.popitem()[1].close()

    def _open_own_validation(self, client_id: int, ready: Ready) -> None:
        spec, shares = self._workspace.spec, self._workspace.shares
        split = shares.data(shares.folder_of(client_id)).validation
        part = (0, 1) if spec.data_mode == "own" else (client_id, spec.num_clients)
        self._own_validation[client_id] = list(validation_batches(spec, split, *part))
        if spec.data_mode != "own":
            ready.pins[VALIDATION_DATA] = split.digest

    def _score_own_rows(self, client_id: int) -> Measurement:
        """The client keeps the whole score for itself, whatever the master gets of it."""
        found = score(self.replica, self._own_validation[client_id])
        line, folder = score_line(self.round, found), self._local.output_dir
        log.log(
            logging.INFO if self._site else logging.DEBUG,
            "Round %d on client %d's own rows: %s",
            *(self.round, client_id, figures_of(line)),
        )
        if folder and self._group.leads:
            text = json.dumps(line | by_class(found))
            append(folder / f"logs/client-{client_id}-scores.jsonl", [f"{text}\n".encode()])
        if self._workspace.spec.secure_aggregation and found.confusion:
            for name in NOT_MEANS:
                found.metrics.pop(name, None)
            found.headline = found.headline if found.headline in found.metrics else "accuracy"
        return Measurement(client_id=client_id, score=found)

    def _reach(self, last: Entry) -> None:
        self.round, self._checksum = last.round, zlib.crc32(last.SerializeToString())

    def _sketch(self, instruction: Instruction) -> Sketch:
        replica, routine = self.replica, (Instruction.MEASURE, Instruction.FOLLOW)
        if replica.hardware.fused and instruction.kind in routine and self.round % _SKETCHED_EVERY:
            return []
        own = replica.sketch(replica.family or self._workspace.method.family())
        # In the mean over a client's processes, the drift of any of their replicas shows.
        every = self._group.gathered(own)
        return list(np.mean(every, axis=0)) if all(every) else []

    def _measure(self, asked: Instruction) -> list[Measurement]:
        workspace, ids, plan = self._workspace, asked.client_ids, plan_of(asked)
        private = bool(workspace.spec.dp_epsilon)
        if asked.kind == Instruction.CALIBRATE:
            if private:
                raise RunError("the master asked for a calibration, which would not be private")
            measure = partial(calibration.measure, run=workspace.spec)
            return [_report(Client(workspace, id, Plan(0, 0, asked.phase)), measure) for id in ids]
        if asked.kind == Instruction.CHECK:
            if private or workspace.spec.secure_aggregation:
                return [Measurement(client_id=id) for id in ids]
            return [_report(Client(workspace, id, plan), _loss_alone) for id in ids]
        if self._averaging:
            return [self._averaging.measure(plan, id) for id in ids]
        if private:
            return [self._measure_privately(plan, id) for id in ids]
        shared = SharedPasses(ids) if workspace.method.shares_probes and len(ids) > 1 else None
        return [self._run_method(Client(workspace, id, plan, shared)) for id in ids]

    def _run_method(self, client: Client) -> Measurement:
        method, spec = self._workspace.method, self._workspace.spec
        with self._memories[client.id].during(client.plan) as client.memory:
            return _report(client, lambda _: method.measure(client, client.plan), spec)

    def _measure_privately(self, plan: Plan, id: int) -> Measurement:
        agreed, message = self._group.agreed, zlib.crc32(plan.message.tobytes())
        request = f"{plan.round}/{self._checksum}/{plan.lr}/{plan.phase}/{message}"
        if earlier := agreed(lambda: self.budgets[id].recall(request)):
            return earlier
        mechanism = agreed(lambda: self.budgets[id].mechanism)
        measurement = self._run_method(PrivateClient(self._workspace, id, plan, mechanism))
        if self._group.leads:
            self.budgets[id].record(request, measurement)
        return measurement


def _check_quantization_has_effect(replica: Replica, family: Family) -> None:
    hardware, linear = replica.hardware, linear_matrices(replica.learner.model)
    if hardware.storage not in FORMATS or replica.weights.compact.keys() & linear.keys():
        return
    if not (hardware.int8 and replica.space(family).factored):
        raise InputError(
            f"--model-dtype={hardware.storage} would have no effect, as every matrix is trained in "
            "float32. Add --lora or --trainable, or choose a method that trains fewer"
        )


def _report(
    client: Client,
    measure: Callable[[Client], Report],
    compression: CompressionOptions | None = None,
) -> Measurement:
    try:
        rows = [np.asarray(row, float).ravel() for row in measure(client)]
        if not all(np.isfinite(row).all() for row in rows):
            raise NotFinite
    except NotFinite:
        return Measurement(client_id=client.id, outcome=Measurement.NOT_FINITE)
    measurement = client.measurement()
    for index, row in enumerate(rows):
        measurement.rows.append(encode_row(row, compression, client.id, client.plan.round, index))
    return measurement


def _loss_alone(client: Client) -> Report:
    client.losses(Directions("check", 1), 0)
    return []
