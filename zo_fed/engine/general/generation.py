"""Greedy decoding through a model's own `generate`, at w or at one probe."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from zo_fed.engine.architectures import longest_prompt
from zo_fed.engine.decoding import Ending
from zo_fed.engine.general.padding import Layout
from zo_fed.engine.general.passes import Passes
from zo_fed.engine.overlay import Overlay
from zo_fed.engine.workers import spread

# Of the prompts and continuations of one call, whose keys and values it keeps.
_MOST_TOKENS = 4096

Prompts = Sequence[tuple[int, ...]]


class Generator:
    def __init__(self, passes: Passes, layout: Layout, config: PreTrainedConfig) -> None:
        self._passes, self._layout, self._config = passes, layout, config

    def decode(
        self, prompts: Prompts, overlay: Overlay, ending: Ending, alone: bool
    ) -> list[list[int]]:
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        runs = [order]
        if not self._may_pad:
            runs = [list(run) for _, run in groupby(order, lambda index: len(prompts[index]))]
        groups, workers = [], self._passes.hardware.workers
        for run in runs:
            size = min(
                _MOST_TOKENS // (len(prompts[run[-1]]) + ending.most), -(-len(order) // workers)
            )
            size = 1 if alone else max(1, size)
            groups += [run[first : first + size] for first in range(0, len(run), size)]

        def together(group: list[int]) -> list[list[int]]:
            own = [prompts[index] for index in group]
            tokens = self._passes.shell.run(lambda m: self._generate(m, own, ending)[0], overlay)
            return [_until_stop(row, ending) for row in tokens.tolist()]

        decoded = [row for rows in spread(together, groups, workers) for row in rows]
        return [row for _, row in sorted(zip(order, decoded, strict=True))]

    @cached_property
    def _may_pad(self) -> bool:
        """Some models ignore the mask, or count positions from the padding."""
        first, ending = self._config.vocab_size // 2, Ending(lambda token: False, 2)
        short, longer = tuple(range(first, first + 3)), tuple(range(first, first + 9))
        alone, padded = (
            self._passes.shell.run(
                lambda model: self._generate(model, prompts, ending, True)[1][-1][0],  # noqa: B023
                Overlay(self._passes.weights),
                self._passes.hardware.in_float32(),
            )
            for prompts in ([short], [short, longer])
        )
        return torch.allclose(padded, alone, atol=1e-3 * alone.abs().max().item())

    def _generate(
        self, model: Any, prompts: Prompts, ending: Ending, logits: bool = False
    ) -> tuple[Tensor, Any]:
        """The new tokens, and on request each step's logits."""
        layout = self._layout
        tokens, mask = layout.padded(prompts, "right" if layout.decoder_start else "left")
        inputs, start = {"input_ids": tokens, "attention_mask": mask}, tokens
        if layout.decoder_start:
            start = tokens.new_tensor(layout.decoder_start).expand(len(tokens), -1)
            inputs["decoder_input_ids"] = start
        # A checkpoint's own settings may ask for beams, sampling or penalties.
        plain = GenerationConfig(
            max_new_tokens=min(ending.most, longest_prompt(self._config) - start.shape[1] + 1),
            pad_token_id=layout.pad,
            decoder_start_token_id=next(iter(layout.decoder_start), None),
            return_dict_in_generate=True,
            output_logits=logits,
        )
        getattr(model, "get_base_model", lambda: model)().generation_config = plain
        model.generation_config = plain

        def ended(so_far: Tensor, *_: object, **__: object) -> Tensor:
            return torch.tensor(
                list(map(ending.stops, so_far[:, -1].tolist())), device=tokens.device
            )

        output = model.generate(**inputs, stopping_criteria=[ended])
        return output.sequences[:, start.shape[1] :], output.logits


def _until_stop(tokens: list[int], ending: Ending) -> list[int]:
    return tokens[: next((n + 1 for n, token in enumerate(tokens) if ending.stops(token)), None)]
