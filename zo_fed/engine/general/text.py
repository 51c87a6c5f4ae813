"""The general engine for text. It answers the packed engine's questions for any language model."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zo_fed.engine.decoding import Ending
from zo_fed.engine.general import factored
from zo_fed.engine.general.generation import Generator
from zo_fed.engine.general.padding import Layout, Padded, groups_of
from zo_fed.engine.general.passes import Passes
from zo_fed.engine.general.shell import Job, WritesParameters
from zo_fed.engine.hardware import MEMORY_ADVICE, Hardware, explaining_memory
from zo_fed.engine.overlay import LayerProbes, Overlay, Probes
from zo_fed.engine.weights import Weights
from zo_fed.engine.workers import spread
from zo_fed.errors import InputError, RunError, first_line
from zo_fed.tasks.batches import Batch, Example
from zo_fed.zo.factors import Factors, in_order, joined
from zo_fed.zo.terms import Array


class GeneralEngine:
    """An `isolated` one gives every example passes of its own, as a private run needs."""

    name = "general"

    def __init__(
        self,
        model: Any,
        weights: Weights,
        hardware: Hardware,
        layout: Layout,
        isolated: bool = False,
    ) -> None:
        self._passes, self._layout = Passes(model, weights, hardware, isolated), layout
        self._isolated, self._hardware = isolated, hardware
        config = model.config.get_text_config()
        if hasattr(config, "rescale_every"):  # RWKV would rewrite its weights, for float16's sake
            config.rescale_every = 0
        widths = [max(weights.shapes[name]) for name in self._passes.shell.linear]
        # Bytes: a few of the widest activations, and the scores of one pair of tokens.
        self._per_token = 16 * max(widths, default=1024)
        self._per_pair = 8 * np.max(getattr(config, "num_attention_heads", None) or 1)
        self._per_read = 8 * config.vocab_size * (layout.kind != "classifier")
        self._generator = Generator(self._passes, layout, config)
        self._check(model.config.model_type, config.vocab_size)

    def outcomes(self, batch: Batch, probes: Probes | None) -> Array:
        """Losses and likeliest answers, at w or at each probe: `[2, probes, examples]`."""
        groups = self._groups(batch)
        if self._isolated and probes:
            groups = [[index] for index in range(len(batch.examples))]
        jobs = [self._padded(batch, group).outcomes for group in groups]
        with explaining_memory(MEMORY_ADVICE):
            outcomes = self._passes.outcomes(jobs, [self._size(batch, g) for g in groups], probes)
        return outcomes[:, :, np.argsort(list(chain(*groups)))]

    def answer_logits(self, batch: Batch) -> Array:
        """At w, of the answers that the batch lists: `[examples, answers]`."""

        def job(group: list[int]) -> Job:
            return lambda model: self._padded(batch, group).logits(model).T

        groups = self._groups(batch)
        with explaining_memory(MEMORY_ADVICE):
            logits = self._passes.outcomes(list(map(job, groups)), [], None)[:, 0].T
        return logits[np.argsort(list(chain(*groups)))]

    def passes(self, batch: Batch, probes: Probes) -> float:
        """Whole ones, even where probes share the lower layers."""
        return len(batch.examples) * len(probes.keys)

    def factors(self, batch: Batch, probes: LayerProbes, reads: Sequence[int]) -> Factors:
        """What factored probes measure at these of the batch's reads, with their cost."""
        firsts = [0, *accumulate(len(example.targets) for example in batch.examples)]

        def run(group: list[int]) -> tuple[Factors, Any] | None:
            own = np.concatenate([np.arange(firsts[n], firsts[n + 1]) for n in group])
            if not (chosen := np.isin(own, reads)).any():
                return None
            padded = self._padded(batch, group)
            padded.keep(np.flatnonzero(chosen).tolist())
            if self._layout.kind == "encoder-decoder":  # of which only the decoder is probed
                padded.encoded = self._passes.shell.run(padded.encode, Overlay(probes.weights))
            rows = () if self._layout.kind == "classifier" else (padded.reads, padded.real)
            probed = factored.Probed(
                padded.margins, len(group), self._size(batch, group, True), *rows
            )
            return factored.measure(self._passes, probed, probes), own[chosen]

        with explaining_memory(MEMORY_ADVICE):
            parts = list(filter(None, spread(run, self._groups(batch), self._hardware.workers)))
        order = np.argsort(np.concatenate([own for _, own in parts]))
        return in_order(joined([factors for factors, _ in parts]), order)

    def decode(
        self, prompts: Sequence[tuple[int, ...]], probes: Probes | None, ending: Ending
    ) -> list[list[list[int]]]:
        """Each prompt's greedy continuation, at w or at each probe."""
        overlays = probes.each(self._passes.weights) if probes else [Overlay(self._passes.weights)]
        alone = self._isolated and probes is not None
        with explaining_memory(MEMORY_ADVICE):
            return [self._generator.decode(prompts, each, ending, alone) for each in overlays]

    def _groups(self, batch: Batch) -> list[list[int]]:
        lengths = [len(example.tokens) for example in batch.examples]
        reads = sum(len(example.targets) for example in batch.examples)
        per_token = self._per_token + self._per_pair * max(lengths)
        per_token += self._per_read * reads // sum(lengths)
        # A prompt's padding reaches only the decoder's keys and values, an eighth of the work.
        chooses = self._layout.kind == "encoder-decoder" and batch.answers
        return groups_of(lengths, self._hardware.budget // per_token, 16 if chooses else 1)

    def _size(self, batch: Batch, group: list[int], probing: bool = False) -> int:
        """Bytes of a pass. Factored probes of an encoder-decoder model run its answers alone."""
        reads = [len(batch.examples[index].targets) for index in group]
        width = rows = len(batch.examples[group[0]].tokens)
        if probing and self._layout.kind == "encoder-decoder":
            rows = max(reads) + width // 4  # for the copies of the prompt's keys and values
        per_token = self._per_token + self._per_pair * width
        return int(len(group) * rows * per_token + self._per_read * sum(reads))

    def _padded(self, batch: Batch, group: list[int]) -> Padded:
        return Padded([batch.examples[index] for index in group], batch.answers, self._layout)

    def _check(self, architecture: str, vocabulary: int) -> None:
        """Hold a text's logits among others, from a narrowed head, to its plain forward pass."""
        layout, name = self._layout, f'--large-model: the architecture "{architecture}"'
        usual = [token for token in range(vocabulary // 2, vocabulary) if token != layout.pad]
        short = Example((*layout.start, *usual[:5], *layout.end), (0,))
        longer = Example((*layout.start, *usual[5:14], *layout.end), (0,))
        followed = Example((*short.tokens, *usual[14:17]), (0,) * 4)
        answers, exact = tuple(usual[:8]), self._hardware.in_float32()

        def logits(examples: list[Example], narrow: bool) -> Tensor:
            padded, overlay = Padded(examples, answers, layout), Overlay(self._passes.weights)
            return self._passes.shell.run(lambda m: padded.logits(m, narrow)[0], overlay, exact)

        try:
            with explaining_memory(MEMORY_ADVICE):
                alone, found = logits([short], False), {"padding": logits([short, longer], True)}
                if layout.kind in ("causal", "encoder-decoder"):
                    found = {"the tokens after it": logits([followed], False)} | found
        except WritesParameters:
            raise InputError(f"{name} changes its own weights in a forward pass") from None
        except RunError:
            raise
        except Exception as error:
            raise InputError(f"{name} does not run on plain text: {first_line(error)}") from None
        for cause, other in found.items():
            if not torch.allclose(
                other, alone, atol=1e-3 * alone.abs().max().item(), equal_nan=True
            ):
                raise InputError(f"{name} cannot be scored, as a token's logits depend on {cause}")
