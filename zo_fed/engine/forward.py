"""The engine. Its one question: given a batch and some probes, what are the losses?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from zo_fed.engine import attention
from zo_fed.engine.attention import PackedAttention, ReadAttention
from zo_fed.engine.costs import Costs
from zo_fed.engine.hardware import Hardware, explaining_memory
from zo_fed.engine.leaves import Leaves, Pass, Trunk
from zo_fed.engine.micro_batches import split
from zo_fed.engine.overlay import Overlay
from zo_fed.engine.packing import pack
from zo_fed.engine.weights import Weights
from zo_fed.engine.workers import spread
from zo_fed.tasks.batches import Batch, Example
from zo_fed.zo.addresses import Keys
from zo_fed.zo.directions import Directions
from zo_fed.zo.estimators import Array
from zo_fed.zo.update import Combination


@dataclass(frozen=True)
class Probes:
    """The points w + `moved` + `lengths[i]` z(`keys[i]`)."""

    directions: Directions
    keys: Keys
    lengths: Array
    moved: Combination | None = None
    # The tokens that the loss does not read stay at w + `moved`.
    reads_only: bool = False


class Engine:
    def __init__(self, model: PreTrainedModel, weights: Weights, hardware: Hardware) -> None:
        self._model, self._weights, self._hardware = model, weights, hardware
        self._leaves = Leaves(model, hardware)
        self._costs = Costs(model.config, self._leaves.products, weights)
        model.set_attn_implementation(attention.NAME)
        model.config.pad_token_id = None  # or GPT-2 waits for the device, to look for padding
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(hardware.device))
        self._run = self._forward
        if hardware.compile:
            self._run = torch.compile(self._forward, mode="reduce-overhead")

    def losses(self, batch: Batch, probes: Probes) -> Array:
        """Each example's loss at each probe: `[probes, examples]`."""
        losses: Array = self._outcomes(batch, probes)[0]
        return losses

    def score(self, batch: Batch) -> tuple[Array, Array]:
        """Each example's loss at w, and whether its targets are the likeliest: `[examples]`."""
        losses, right = self._outcomes(batch, None)
        return losses[0], right[0]

    def passes(self, batch: Batch, probes: Probes) -> float:
        """What `losses` costs, in plain forward passes of one example."""
        return self._costs.passes(
            batch, len(probes.keys), self._first_stage(probes), probes.reads_only
        )

    def _outcomes(self, batch: Batch, probes: Probes | None) -> Array:
        """Losses and hits, `[2, probes, examples]`, from passes that fit the budget."""
        hardware, workers = self._hardware, self._hardware.workers
        count, reads_only = (len(probes.keys), probes.reads_only) if probes else (1, False)
        dense = bool(probes and not probes.directions.factored)
        groups, parts = split(
            self._costs.sizes(batch, reads_only, dense and hardware.batched), count, hardware
        )

        @torch.inference_mode()
        def prepare(group: slice) -> Pass:
            return self._shared_part(batch.examples[group], batch.answers, probes)

        @torch.inference_mode()
        def run(job: tuple[Pass, slice]) -> Tensor:
            shared, part = job
            if probes:
                terms = probes.directions.terms(probes.keys[part], probes.lengths[part])
                shared = replace(
                    shared, overlay=replace(shared.overlay, probes=terms), copies=len(terms)
                )
            return self._run(shared).clone()  # a CUDA graph would overwrite it

        columns = []
        with explaining_memory("lower --memory-budget, or use --offload with half precision"):
            # A few groups at a time, as each one's trunk is kept until its probes are done.
            for start in range(0, len(groups), workers):
                prepared = spread(prepare, groups[start : start + workers], workers)
                done = iter(spread(run, list(product(prepared, parts)), workers))
                columns += [torch.cat([next(done) for _ in parts], dim=1) for _ in prepared]
            # The one point at which the host waits for the device.
            return np.asarray(torch.cat(columns, dim=2).cpu().numpy(), dtype=np.float64)

    def _shared_part(
        self, examples: Sequence[Example], answers: Sequence[int] | None, probes: Probes | None
    ) -> Pass:
        """Do the work that all probes share. Returns the pass that finishes it, without probes."""
        packed = pack(examples, answers, self._hardware.device, self._hardware.compile)
        depth = self._leaves.depth
        whole = Pass(Overlay(self._weights), packed, PackedAttention(packed), range(depth))
        if probes is None:
            return whole
        if change := probes.moved:
            moved = change, probes.directions.terms(change.keys, change.coefficients)
            whole = replace(whole, overlay=Overlay(self._weights, moved))
        first = self._first_stage(probes)
        if not (first or probes.reads_only):
            return whole

        trunk = Trunk()
        whole = replace(whole, first_stage=first, trunk=trunk)
        rest = replace(whole, blocks=range(first, depth))
        if not probes.reads_only:
            self._logits(replace(whole, blocks=range(first)))
            return rest
        self._logits(replace(whole, attention=PackedAttention(packed, trunk.memory)))
        if trunk.hidden is not None:
            trunk.hidden = trunk.hidden[:, packed.reads]
        reads = packed.of_reads()
        return replace(rest, pack=reads, attention=ReadAttention(reads, trunk.memory))

    def _forward(self, current: Pass) -> Tensor:
        logits, targets = self._logits(current), current.pack.targets
        counted = targets >= 0
        targets = targets.clamp(min=0).expand(current.copies, -1, -1)
        losses = -logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        right = ((logits.argmax(-1) == targets) | ~counted).all(-1)
        return torch.stack([(losses * counted).sum(-1) / counted.sum(-1), right.float()])

    def _logits(self, current: Pass) -> Tensor:
        """`[copies, examples, reads, answers]`"""
        self._leaves.cursor.current, packed = current, current.pack
        logits: Tensor = self._model(
            input_ids=packed.tokens.expand(current.copies_at(0), -1),
            position_ids=packed.positions[None],
            logits_to_keep=packed.reads,
            use_cache=False,
            zo_fed_attention=current.attention,
        ).logits.unflatten(1, packed.targets.shape)
        return logits

    def _first_stage(self, probes: Probes) -> int:
        return min(self._leaves.stage_of[name] for name in probes.directions.names)
