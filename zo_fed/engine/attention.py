"""Causal attention over packed examples, registered with Transformers."""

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
            mask = _causal(torch.where(together, slot[:, None] - slot, -1), window)
            self._masks[copies, window] = mask.repeat(copies, 1, 1)[:, None]
        return self._masks[copies, window]


class ReadAttention:
    """Attention of the read tokens alone: to their remembered contexts, and to one another."""

    def __init__(self, reads: Pack, memory: Memory) -> None:
        self._pack, self._memory = reads, memory

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # copies, key heads, query heads in a group, examples, reads (r, s), context, head width
        reads, contexts = self._pack.targets.shape, self._pack.contexts
        query = query.unflatten(1, (key.shape[1], -1)).unflatten(3, reads)
        key, value = key.unflatten(2, reads), value.unflatten(2, reads)
        past_key, past_value = (past[:, contexts] for past in self._memory[layer.module])
        scores = torch.cat(
            [
                torch.einsum("chgerw,helw->chgerl", query, past_key),
                torch.einsum("chgerw,chesw->chgers", query, key),
            ],
            dim=-1,
        )
        shares = torch.add(self._mask(layer.window), scores, alpha=layer.scale).softmax(-1)
        of_past, of_reads = shares.split([contexts.shape[1], reads[1]], dim=-1)
        mixed = torch.einsum("chgers,chesw->cerhgw", of_reads, value)
        mixed += torch.einsum("chgerl,helw->cerhgw", of_past, past_value)
        return mixed.flatten(3, 4).flatten(1, 2)

    def _mask(self, window: int | None) -> Tensor:
        """`[examples, reads, context + reads]`"""
        in_context = self._pack.contexts >= 0
        past, step = (
            torch.arange(size, device=in_context.device)
            for size in (in_context.shape[1], self._pack.targets.shape[1])
        )
        own = in_context.sum(1, keepdim=True) + step
        # An empty slot is put beyond every read, where causality hides it.
        positions = torch.cat([torch.where(in_context, past, own[:, -1:] + 1), own], dim=1)
        return _causal(own[:, :, None] - positions[:, None, :], window)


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
    seen = (distance >= 0) & (distance < window) if window else distance >= 0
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
