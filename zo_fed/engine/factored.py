"""Factored probes of a language model. zo/factors.py says what they measure.

One pass runs the batch as it is. Each probe then adds a vector to one layer's output at the reads,
and runs those tokens alone from that block up, each attending to the unchanged other tokens.
The head is linear, so a probe's effect on a margin is one dot product with the last hidden state.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from zo_fed.engine.attention import Memory, PackedAttention, ReadAttention
from zo_fed.engine.costs import Costs
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.kernels import converting_linear
from zo_fed.engine.leaves import Leaves, Pass, Trunk
from zo_fed.engine.micro_batches import split
from zo_fed.engine.overlay import LayerProbes, Overlay
from zo_fed.engine.packing import Pack, pack
from zo_fed.engine.taps import Nudge, Recording, layer_factors
from zo_fed.engine.workers import spread
from zo_fed.tasks.batches import Batch
from zo_fed.zo.factors import Factors, joined

# So that a probe of a layer whose output is all zeros still has a length.
_SMALLEST_SIZE = 1e-6


class FactoredProber:
    def __init__(
        self, logits: Callable[[Pass], Tensor], leaves: Leaves, costs: Costs, hardware: Hardware
    ) -> None:
        self._logits, self._leaves, self._costs, self._hardware = logits, leaves, costs, hardware

    def measure(self, batch: Batch, probes: LayerProbes, reads: Sequence[int]) -> Factors:
        """At these reads, which are counted through the batch's examples and are in order."""
        firsts = [0, *accumulate(len(example.targets) for example in batch.examples)]
        chosen = np.array(reads)

        @torch.inference_mode()
        def run(group: slice) -> Factors | None:
            own = chosen[(firsts[group.start] <= chosen) & (chosen < firsts[group.stop])]
            if not len(own):
                return None
            device = self._hardware.device
            packed = pack(batch.examples[group], batch.answers, device, False, self._leaves.causal)
            counted = packed.counted[torch.from_numpy(own - firsts[group.start]).to(device)]
            return self._measure_pack(replace(packed, counted=counted), probes)

        groups, _ = split(self._costs.kept_sizes(batch), 1, self._hardware)
        return joined([part for part in spread(run, groups, self._hardware.workers) if part])

    def _measure_pack(self, packed: Pack, probes: LayerProbes) -> Factors:
        leaves, reads = self._leaves, packed.reads[packed.counted]
        overlay = Overlay(probes.weights)
        memory: Memory = {}
        recording = Recording(probes.layers, reads)
        attention = PackedAttention(packed, memory)
        whole = Pass(overlay, packed, attention, range(leaves.depth), recording=recording)
        logits = self._logits(whole)[0]
        margins, gradient = self._margins(logits, packed, overlay)
        del logits

        at_reads = Pass(overlay, packed.of_reads(), ReadAttention(packed, memory), range(0))
        copies = max(1, self._hardware.budget // self._costs.probe_size(packed) - 1)
        tokens = packed.lanes[packed.owners >= 0]  # with a shared prefix once for each example
        factors = []
        for layer in probes.layers:
            product = leaves.product_of[layer.name]
            sizes = recording.sizes[product.stage if product.joins_stream else layer.name]
            inputs = at_all = recording.inputs[layer]
            of_reads = sizes
            if product.stage < leaves.depth:  # above the blocks, there are only the reads
                inputs, at_all, of_reads, sizes = (
                    inputs[reads],
                    inputs[tokens],
                    sizes[reads],
                    sizes[tokens],
                )
            lengths = probes.mu * of_reads.clamp(min=_SMALLEST_SIZE)
            slopes = [gradient.new_zeros(0, len(reads))]
            for vectors in layer.outputs.tensor_split(-(-len(layer.outputs) // copies) or 1):
                if len(vectors):
                    # The first copy gets zeros. Below float32, each pass needs its own.
                    nudge = Nudge(layer.name, pad(vectors, (0, 0, 1, 0)), lengths)
                    last = self._run_from(product.stage, at_reads, recording, nudge)
                    slopes.append(last[1:].sub_(last[0]).mul_(gradient).sum(-1) / lengths)
            factors.append(layer_factors(torch.cat(slopes).T, inputs, at_all, sizes))
        return Factors(factors, margins.cpu().double().numpy(), np.ones(len(reads)))

    def _run_from(self, stage: int, at_reads: Pass, recording: Recording, nudge: Nudge) -> Tensor:
        """The input of a language model's head, or a classifier's logits."""
        logits = self._logits(
            replace(
                at_reads,
                blocks=range(stage, self._leaves.depth),
                copies=len(nudge.vectors),
                first_stage=stage,
                trunk=Trunk(recording.entering[stage]),
                nudge=nudge,
            )
        )
        return nudge.last_hidden if self._leaves.head else logits

    def _margins(self, logits: Tensor, packed: Pack, overlay: Overlay) -> tuple[Tensor, Tensor]:
        """Each read's margin, and its gradient at what `_run_from` gives. Overwrites the logits."""
        targets = packed.targets.flatten()[packed.counted][:, None]
        # Granite divides its logits by a constant, and Gemma 3 may cap them softly.
        slope = 1 / getattr(self._leaves.config, "logits_scaling", 1)
        if cap := getattr(self._leaves.config, "final_logit_softcapping", None):
            slope = 1 - (logits / cap).square()
        logits = packed.of_answers(logits)
        own = logits.gather(1, targets)[:, 0]
        of_others = logits.scatter_(1, targets, -torch.inf).logsumexp(1)
        shares = logits.sub_(of_others[:, None]).exp_().scatter_(1, targets, -1)
        shares = shares if packed.pooling is None else shares @ packed.pooling
        if self._leaves.head is None:
            return of_others - own, shares
        head = overlay.base(self._leaves.head.weight, packed.answers)
        return of_others - own, converting_linear(shares.mul_(slope), head.T)
