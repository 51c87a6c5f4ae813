"""Greedy decoding through the engine's leaves, at w or at one probe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from zo_fed.engine.architectures import longest_prompt
from zo_fed.engine.attention import CachedAttention, Memory, PackedAttention
from zo_fed.engine.costs import Costs
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.leaves import Pass
from zo_fed.engine.micro_batches import fitting
from zo_fed.engine.overlay import Overlay
from zo_fed.engine.packing import Pack, pack
from zo_fed.engine.workers import spread
from zo_fed.tasks.batches import Batch, Example

# Each step reads all the weights, so keys and values may take this much even on a small budget.
_CACHE_BYTES = 2**29
# Ends a continuation, in place of a token whose logits were not finite.
OVERFLOW = -1


@dataclass(frozen=True)
class Ending:
    stops: Callable[[int], bool]  # whether a token is the last
    most: int


@dataclass(frozen=True)
class Decoder:
    logits: Callable[[Pass], Tensor]
    config: PreTrainedConfig
    costs: Costs
    hardware: Hardware

    def decode(
        self, prompts: Sequence[tuple[int, ...]], overlay: Overlay, ending: Ending
    ) -> list[list[int]]:
        """Prompts of like length go together, since a cache is as long as its longest."""
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        sizes = [self.costs.remembered * (len(prompts[index]) + ending.most) for index in order]
        decoded: dict[int, list[int]] = {}
        for group in fitting(sizes, max(_CACHE_BYTES, self.hardware.budget)):
            together = self._together([prompts[index] for index in order[group]], overlay, ending)
            decoded.update(zip(order[group], together, strict=True))
        return [decoded[index] for index in range(len(prompts))]

    @torch.inference_mode()
    def _together(
        self, prompts: Sequence[tuple[int, ...]], overlay: Overlay, ending: Ending
    ) -> list[list[int]]:
        device, blocks = self.hardware.device, range(self.config.num_hidden_layers)
        examples = [Example(prompt, (0,)) for prompt in prompts]
        cache = CachedAttention([len(prompt) for prompt in prompts], ending.most, device)

        @torch.inference_mode()
        def prefill(group: slice) -> Tensor:
            memory: Memory = {}
            packed = pack(examples[group], None, device, bucketed=False)
            logits = self.logits(Pass(overlay, packed, PackedAttention(packed, memory), blocks))
            cache.fill(group, packed, memory)
            return _likeliest(logits[0])

        sizes = self.costs.sizes(Batch(examples, None), False).examples
        groups = fitting(sizes, self.hardware.budget)
        tokens = torch.cat(spread(prefill, groups, self.hardware.workers))

        outputs: list[list[int]] = [[] for _ in prompts]
        room = [min(ending.most, longest_prompt(self.config) - len(p) + 1) for p in prompts]
        running = list(range(len(prompts)))
        while True:
            going = []
            for row, (index, token) in enumerate(zip(running, tokens.tolist(), strict=True)):
                outputs[index].append(token)
                ended = token == OVERFLOW or ending.stops(token)
                if len(outputs[index]) < room[index] and not ended:
                    going.append(row)
            if not going:
                return outputs
            running, tokens = [running[row] for row in going], tokens[going]
            positions = [len(prompts[index]) + len(outputs[index]) - 1 for index in running]
            cache.step(running, positions)
            step = Pass(overlay, _one_token_each(tokens, positions), cache, blocks)
            tokens = _likeliest(self.logits(step)[0])


def _likeliest(logits: Tensor) -> Tensor:
    highest, tokens = logits.max(-1)
    return tokens.where(highest.isfinite(), OVERFLOW)


def _one_token_each(tokens: Tensor, positions: list[int]) -> Pack:
    every = torch.arange(len(tokens), device=tokens.device)
    outline = pack([Example((0,), (0,))], None, tokens.device, bucketed=False)
    return replace(
        outline, tokens=tokens, positions=tokens.new_tensor(positions), reads=every, counted=every
    )
