"""The engine. Its one question: given a batch and some probes, what are the losses?"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from zo_fed.engine import attention
from zo_fed.engine.hardware import Hardware, explaining_memory
from zo_fed.engine.leaves import Leaves, Pass
from zo_fed.engine.micro_batches import split
from zo_fed.engine.overlay import Overlay
from zo_fed.engine.packing import Pack, pack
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


class Engine:
    def __init__(self, model: PreTrainedModel, weights: Weights, hardware: Hardware) -> None:
        self._model, self._weights, self._hardware = model, weights, hardware
        self._leaves = Leaves(model, hardware)
        model.set_attn_implementation(attention.NAME)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(hardware.device))
        shapes = [weights.exact[each.weight].shape for each in self._leaves.products]
        self._widest = max(max(shape) for shape in shapes)
        self._largest = max(shape.numel() for shape in shapes)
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

    def _outcomes(self, batch: Batch, probes: Probes | None) -> Array:
        """Losses and hits, `[2, probes, examples]`, from passes that fit the budget."""
        hardware, examples = self._hardware, batch.examples
        groups, parts = split(
            [self._bytes(example, batch) for example in examples],
            sum(len(example.tokens) for example in examples),
            len(probes.keys) if probes else 1,
            # Batched, each probe's copy of a weight exists at once: in float32, and rounded.
            6 * self._largest * hardware.batched,
            hardware,
        )
        packs = [
            pack(examples[group], batch.answers, hardware.device, hardware.compile)
            for group in groups
        ]
        stages = self._leaves.stage_of
        first_stage = min(stages[name] for name in probes.directions.names) if probes else 0

        @torch.inference_mode()
        def run(job: tuple[slice, Pack]) -> Tensor:
            part, packed = job
            current = Pass(self._overlay(probes, part), packed, part.stop - part.start, first_stage)
            return self._run(current).clone()  # a CUDA graph would overwrite it

        with explaining_memory("lower --memory-budget, or use --offload with half precision"):
            done = iter(spread(run, list(product(parts, packs)), hardware.workers))
            whole = torch.cat([torch.cat([next(done) for _ in packs], dim=2) for _ in parts], dim=1)
            # The one point at which the host waits for the device.
            return np.asarray(whole.cpu().numpy(), dtype=np.float64)

    def _forward(self, current: Pass) -> Tensor:
        packed = current.pack
        self._leaves.cursor.current = current
        logits = self._model(
            input_ids=packed.tokens.expand(current.copies_at(0), -1),
            position_ids=packed.positions[None],
            logits_to_keep=packed.reads,
            use_cache=False,
            packed_attention=attention.PackedAttention(packed),
        ).logits.unflatten(1, packed.targets.shape)
        counted = packed.targets >= 0
        targets = packed.targets.clamp(min=0).expand(current.copies, -1, -1)
        losses = -logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        right = ((logits.argmax(-1) == targets) | ~counted).all(-1)
        return torch.stack([(losses * counted).sum(-1) / counted.sum(-1), right.float()])

    def _overlay(self, probes: Probes | None, part: slice) -> Overlay:
        if probes is None:
            return Overlay(self._weights)
        directions, moved = probes.directions, probes.moved
        return Overlay(
            self._weights,
            (moved, directions.terms(moved.keys, moved.coefficients)) if moved else None,
            directions.terms(probes.keys[part], probes.lengths[part]),
        )

    def _bytes(self, example: Example, batch: Batch) -> int:
        """The activations of one copy of an example, at their peak."""
        config, length = self._model.config, len(example.tokens)
        logits = config.vocab_size if batch.answers is None else len(batch.answers)
        # Two of the widest activations, several narrow ones, and a row of the attention mask.
        per_token = 2 * self._widest + 6 * config.hidden_size + length
        return int(4 * (length * per_token + 2 * logits * len(example.targets)))
