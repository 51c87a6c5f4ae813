"""Attention over packed examples, registered with Transformers."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from zo_fed.engine.packing import Pack

NAME = "zo_fed_packed"


# Each attention module's keys and values in one unperturbed pass: `[heads, tokens, head width]`.
Memory = dict[nn.Module, tuple[Tensor, Tensor]]


class Layer(NamedTuple):
    module: nn.Module
    scale: float
    window: int | None


class PackedAttention:
    """Attention for one pass. It leaves its keys and values in `memory`, if there is one."""

    def __init__(self, pack: Pack, memory: Memory | None = None) -> None:
        self._pack, self._memory = pack, memory
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From `[copies, heads, tokens, head width]` to `[copies, tokens, heads, head width]`."""
        if self._memory is not None:
            self._memory[layer.module] = key[0], value[0]
        copies, heads, _, width = query.shape
        if key.shape[1] != heads and not query.is_cpu:
            # CUDA's only kernel for grouped queries in float32 holds all scores in memory.
            key, value = (x.repeat_interleave(heads // key.shape[1], 1) for x in (key, value))
        mixed = scaled_dot_product_attention(
            self._in_lanes(query),
            self._in_lanes(key),
            self._in_lanes(value),
            self._mask(copies, layer.window),
            scale=layer.scale,
            enable_gqa=key.shape[1] != heads,
        )
        by_slot = mixed.transpose(1, 2).reshape(copies, -1, heads, width)
        return by_slot.index_select(1, self._pack.slots)

    def _in_lanes(self, x: Tensor) -> Tensor:
        """`[copies * lanes, heads, length, head width]`"""
        lanes = self._pack.lanes
        by_slot = x.transpose(1, 2).contiguous().index_select(1, lanes.flatten())
        return by_slot.view(-1, lanes.shape[1], *by_slot.shape[2:]).transpose(1, 2)

    def _mask(self, copies: int, window: int | None) -> Tensor:
        if (copies, window) not in self._masks:
            owners = self._pack.owners
            slot = torch.arange(owners.shape[1], device=owners.device)
            together = owners[:, :, None] == owners[:, None, :]
            distance = slot[:, None] - slot if self._pack.causal else 0
            mask = _causal(torch.where(together, distance, -1), window)
            self._masks[copies, window] = mask.repeat(copies, 1, 1)[:, None]
        return self._masks[copies, window]


class ReadAttention:
    """Attention of the counted reads alone, each to itself and to its remembered context."""

    def __init__(self, pack: Pack, memory: Memory) -> None:
        self._memory, self._counted = memory, pack.counted
        reads = pack.reads.view_as(pack.targets)
        positions = pack.positions[reads]
        self._tokens = pack.contexts.scatter(1, positions, reads)
        past = torch.arange(self._tokens.shape[1], device=reads.device)
        self._distance = positions[:, :, None] - past  # [examples, reads, length]
        if not pack.causal:  # every other token of its example is then like an earlier one
            self._distance = self._distance.abs() * (pack.contexts >= 0)[:, None]
        # Which counted read stands in each slot of `[examples, reads]`; any, in an empty one.
        numbers = torch.arange(len(pack.counted), device=reads.device)
        self._slots = torch.zeros_like(pack.reads).index_copy_(0, pack.counted, numbers)
        self._pasts: dict[nn.Module, list[Tensor]] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From `[copies, heads, reads, head width]` to `[copies, reads, heads, head width]`."""
        if len(query) > 1 and not any(x.stride(0) for x in (query, key, value)):  # copies of one
            return self(layer, query[:1], key[:1], value[:1]).expand(len(query), -1, -1, -1)
        if layer.module not in self._pasts:  # each as [examples, key heads, length, head width]
            pair = self._memory.pop(layer.module)
            self._pasts[layer.module] = [
                x.transpose(0, 1)[self._tokens].transpose(1, 2).contiguous() for x in pair
            ]
        past_keys, past_values = self._pasts[layer.module]
        (examples, reads, length), heads = self._distance.shape, key.shape[1]
        copies, width = len(query), query.shape[-1]

        # [reads, key heads, query heads in a group, copies, head width]
        query = query.permute(2, 1, 0, 3).unflatten(1, (heads, -1))
        key, value = (x.permute(2, 1, 0, 3)[:, :, None] for x in (key, value))
        own_scores = (query * key).sum(-1) * layer.scale

        by_example = query[self._slots].unflatten(0, (examples, reads)).transpose(1, 2)
        scores = (by_example.flatten(2, 4) @ past_keys.mT).view(examples, heads, reads, -1, length)
        mask = _causal(self._distance - 1, layer.window and layer.window - 1)
        scores = torch.add(mask[:, None, :, None], scores, alpha=layer.scale)
        own = own_scores[self._slots].view(examples, reads, heads, -1, 1).transpose(1, 2)
        of_past, of_own = torch.cat([scores, own], -1).softmax(-1).split([length, 1], -1)
        mixed = (of_past.flatten(2, 3) @ past_values).view(examples, heads, reads, -1, width)

        at = self._counted // reads, slice(None), self._counted % reads
        mixed, of_own = (x[at].unflatten(2, (-1, copies)) for x in (mixed, of_own))
        return torch.addcmul(mixed, of_own, value).flatten(1, 2).permute(2, 0, 1, 3)


class CachedAttention:
    """Attention of one new token for each of some examples, to that example's earlier ones."""

    def __init__(self, lengths: Sequence[int], room: int, device: torch.device) -> None:
        self._lengths, self._size, self._device = lengths, max(lengths) + room, device
        # Each module's keys and values: `[2, examples, heads, positions, head width]`.
        self._cache: dict[nn.Module, Tensor] = {}
        self._held = list(range(len(lengths)))  # the examples in it
        self._lock = threading.Lock()

    def fill(self, examples: slice, prompts: Pack, memory: Memory) -> None:
        """With the keys and values of a pass over these examples' prompts."""
        lengths = self._lengths[examples]
        tokens = prompts.contexts[:, : max(lengths)].clone()
        tokens[range(len(lengths)), [length - 1 for length in lengths]] = prompts.reads
        for module, pair in memory.items():
            heads, _, width = pair[0].shape
            with self._lock:
                if module not in self._cache:
                    shape = 2, len(self._held), heads, self._size, width
                    self._cache[module] = pair[0].new_zeros(shape)
            for cache, values in zip(self._cache[module], pair, strict=True):
                cache[examples, :, : max(lengths)] = values[:, tokens].transpose(0, 1)

    def step(self, examples: list[int], positions: list[int]) -> None:
        """The next pass has a token for each of these examples, at these positions."""
        rows = [self._held.index(example) for example in examples]
        if 2 * len(examples) <= len(self._held):  # a copy pays once half have ended
            self._cache = {module: cache[:, rows] for module, cache in self._cache.items()}
            self._held, rows = examples, list(range(len(examples)))
        self._rows, self._positions = (
            torch.tensor(x, device=self._device) for x in (rows, positions)
        )
        every = self._rows.new_zeros(len(self._held)).index_copy(0, self._rows, self._positions)
        self._distance = every[:, None] - torch.arange(max(positions) + 1, device=self._device)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From `[1, heads, examples, head width]` to `[1, examples, heads, head width]`."""
        cache = self._cache[layer.module][:, :, :, : self._distance.shape[1]]
        for past, new in zip(cache, (key, value), strict=True):
            past[self._rows, :, self._positions] = new[0].transpose(0, 1)
        queries = query.new_zeros(len(self._held), query.shape[1], query.shape[3])
        queries[self._rows] = query[0].transpose(0, 1)
        # The query heads that share a key head stand in for its several queries.
        mixed = scaled_dot_product_attention(
            queries.unflatten(1, (key.shape[1], -1)),
            cache[0],
            cache[1],
            _causal(self._distance, layer.window)[:, None, None],
            scale=layer.scale,
        )
        return mixed.flatten(1, 2)[self._rows][None]


Attention = PackedAttention | ReadAttention | CachedAttention


def _causal(distance: Tensor, window: int | None) -> Tensor:
    seen = (distance >= 0) & (distance < window) if window is not None else distance >= 0
    return torch.where(seen, 0.0, -torch.inf)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    zo_fed_attention: Attention,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return zo_fed_attention(Layer(module, scaling, sliding_window), query, key, value), None


AttentionInterface.register(NAME, _attend)
