"""The packed engine. Its one question: given a batch and some probes, what are the losses?

Examples that share a pass can reach one another in two ways. Attention hides a neighbour by adding
-inf to its score and multiplying its value by 0, and either gives NaN if the neighbour has
overflowed. So an example whose result is not finite runs again alone. Also, kernels may round
differently for each shape of batch, and a slope divides that difference by mu. An `isolated`
engine, as a private run needs, therefore gives every example passes of its own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from zo_fed.engine import attention
from zo_fed.engine.architectures import first_position
from zo_fed.engine.attention import PackedAttention
from zo_fed.engine.costs import Costs
from zo_fed.engine.decoding import OVERFLOW, Decoder, Ending
from zo_fed.engine.factored import FactoredProber
from zo_fed.engine.hardware import MEMORY_ADVICE, Hardware, explaining_memory
from zo_fed.engine.leaves import Leaves, Pass, Trunk
from zo_fed.engine.micro_batches import join_parts, split, split_by_examples, with_anchor
from zo_fed.engine.overlay import LayerProbes, Overlay, Probes
from zo_fed.engine.packing import pack
from zo_fed.engine.weights import Weights
from zo_fed.engine.workers import spread
from zo_fed.tasks.batches import Answers, Batch, Example
from zo_fed.zo.factors import Factors
from zo_fed.zo.terms import Array


class Engine:
    name = "packed"

    def __init__(
        self, model: PreTrainedModel, weights: Weights, hardware: Hardware, isolated: bool = False
    ) -> None:
        self._isolated = isolated
        self._model, self._weights, self._hardware = model, weights, hardware
        self._leaves = Leaves(model, hardware)
        self._costs = Costs(model.config, list(self._leaves.product_of.values()), weights)
        self._first_position = first_position(model.config)
        model.set_attn_implementation(attention.NAME)
        model.config.pad_token_id = None  # or GPT-2 waits for the device, to look for padding
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(hardware.device))
        self._run = self._forward
        if hardware.compile and not isolated:  # the compiler picks kernels by earlier shapes
            self._run = torch.compile(self._forward, mode="reduce-overhead")

    def decode(
        self, prompts: Sequence[tuple[int, ...]], probes: Probes | None, ending: Ending
    ) -> list[list[list[int]]]:
        """Each prompt's greedy continuation, at w or at each probe."""
        decoder = Decoder(self._logits, self._model.config, self._costs, self._hardware)
        overlays = probes.each(self._weights) if probes else [Overlay(self._weights)]

        def alone(prompt: tuple[int, ...], overlay: Overlay) -> list[int]:
            [tokens] = decoder.decode([prompt], overlay, ending)
            return [token for token in tokens if token != OVERFLOW]

        def continuations(overlay: Overlay) -> list[list[int]]:
            if self._isolated and probes:
                return [alone(prompt, overlay) for prompt in prompts]
            together = zip(prompts, decoder.decode(prompts, overlay, ending), strict=True)
            return [alone(prompt, overlay) if OVERFLOW in own else own for prompt, own in together]

        with explaining_memory(MEMORY_ADVICE):
            return [continuations(overlay) for overlay in overlays]

    def passes(self, batch: Batch, probes: Probes) -> float:
        """What `outcomes` costs, in plain forward passes of one example."""
        return self._costs.passes(batch, len(probes.keys), self._first_stage(probes))

    def factors(self, batch: Batch, probes: LayerProbes, reads: Sequence[int]) -> Factors:
        """What factored probes measure at these of the batch's reads, with their cost."""
        prober = FactoredProber(self._logits, self._leaves, self._costs, self._hardware)
        with explaining_memory(MEMORY_ADVICE):
            factors = prober.measure(batch, probes, reads)
        return replace(factors, passes=self._costs.factored_passes(batch, probes, len(reads)))

    def outcomes(self, batch: Batch, probes: Probes | None) -> Array:
        """Losses and likeliest answers, at w or at each probe: `[2, probes, examples]`."""

        def alone(indices: Iterable[int]) -> Tensor:
            batches = (Batch([batch.examples[index]], batch.answers) for index in indices)
            return torch.cat([self._together(single, probes) for single in batches], dim=2)

        with explaining_memory(MEMORY_ADVICE):
            if self._isolated and probes:  # without probes it scores, and nothing is released
                return _on_host(alone(range(len(batch.examples))))
            outcomes = _on_host(self._together(batch, probes))
            if overflowed := np.flatnonzero(~np.isfinite(outcomes).all(axis=(0, 1))).tolist():
                outcomes[:, :, overflowed] = _on_host(alone(overflowed))
            return outcomes

    def answer_logits(self, batch: Batch) -> Array:
        """At w, of the answers that the batch lists: `[examples, answers]`."""

        @torch.inference_mode()
        def run(group: slice) -> Tensor:
            current = self._shared_part(batch.examples[group], batch.answers, None)
            return current.pack.of_answers(self._logits(current))[0]

        groups, _ = split(self._costs.sizes(batch, False), 1, self._hardware)
        with explaining_memory(MEMORY_ADVICE):
            return _on_host(torch.cat(spread(run, groups, self._hardware.workers)))

    @torch.inference_mode()
    def _together(self, batch: Batch, probes: Probes | None) -> Tensor:
        """The outcomes, in as few passes as memory allows."""
        hardware, workers = self._hardware, self._hardware.workers
        count = len(probes.keys) if probes else 1
        dense = bool(probes and not probes.space.factored)
        sizes = self._costs.sizes(batch, dense and hardware.batched and not hardware.fused)
        anchored = bool(probes and hardware.rounds and self._shares_products(probes))
        groups, parts = (split_by_examples if anchored else split)(sizes, count, hardware)

        @torch.inference_mode()
        def prepare(group: slice) -> Pass:
            return self._shared_part(batch.examples[group], batch.answers, probes)

        @torch.inference_mode()
        def run(job: tuple[Pass, slice]) -> Tensor:
            shared, part = job
            if probes:
                own = with_anchor(part, anchored)
                shared = replace(shared, overlay=probes.onto(shared.overlay, own), copies=len(own))
            return self._run(shared).clone()  # a CUDA graph would overwrite it

        columns = []
        # A few groups at a time, as each one's trunk is kept until its probes are done.
        for start in range(0, len(groups), workers):
            prepared = spread(prepare, groups[start : start + workers], workers)
            done = iter(spread(run, list(product(prepared, parts)), workers))
            columns += [join_parts([next(done) for _ in parts], anchored) for _ in prepared]
        return torch.cat(columns, dim=2)

    def _shared_part(
        self, examples: Sequence[Example], answers: Answers | None, probes: Probes | None
    ) -> Pass:
        """Do the work that all probes share. Returns the pass that finishes it, without probes."""
        packed = pack(
            examples, answers, self._hardware.device, self._hardware.compile, self._leaves.causal
        )
        depth = self._leaves.depth
        whole = Pass(Overlay(self._weights), packed, PackedAttention(packed), range(depth))
        if probes is None:
            return whole
        whole = replace(whole, overlay=probes.start(self._weights))
        if not (first := self._first_stage(probes)):
            return whole
        whole = replace(whole, first_stage=first, trunk=Trunk())
        self._logits(replace(whole, blocks=range(first)))
        return replace(whole, blocks=range(first, depth))

    def _forward(self, current: Pass) -> Tensor:
        packed = current.pack
        logits = packed.of_answers(self._logits(current))
        targets = packed.targets.flatten()[packed.counted].expand(current.copies, -1)
        at_reads = -logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        # Over the whole vocabulary, nothing asks for the likeliest.
        likeliest = at_reads if packed.answers is None else logits.argmax(-1).float()
        padded = at_reads.new_zeros(2, current.copies, packed.targets.numel())
        padded.index_copy_(2, packed.counted, torch.stack([at_reads, likeliest]))
        return padded.view(2, -1, *packed.targets.shape).sum(-1) / (packed.targets >= 0).sum(-1)

    def _logits(self, current: Pass) -> Tensor:
        """`[copies, reads that count, tokens that are read]`"""
        self._leaves.cursor.current, packed = current, current.pack
        shape = current.copies_at(0), -1
        inputs: dict[str, object] = {}
        if self._leaves.causal:
            inputs = {"logits_to_keep": packed.reads[packed.counted], "use_cache": False}
        elif hasattr(self._model.config, "type_vocab_size"):
            inputs = {"token_type_ids": packed.segments.expand(shape)}
        positions = packed.positions[None]
        logits: Tensor = self._model(
            input_ids=packed.tokens.expand(shape),
            position_ids=positions + self._first_position if self._first_position else positions,
            zo_fed_attention=current.attention,
            **inputs,
        ).logits
        return logits.view(current.copies, -1, logits.shape[-1])

    def _shares_products(self, probes: Probes) -> bool:
        """Whether the copies multiply by the same matrix anywhere."""
        dense, first = set(probes.space.names) - probes.space.factored, self._first_stage(probes)
        products = self._leaves.product_of.values()
        return any(each.stage >= first and each.weight not in dense for each in products)

    def _first_stage(self, probes: Probes) -> int:
        return min(self._leaves.stage_of[name] for name in probes.space.names)


def _on_host(outcomes: Tensor) -> Array:
    """The one point at which the host waits for the device."""
    return np.asarray(outcomes.cpu().numpy(), dtype=np.float64)
