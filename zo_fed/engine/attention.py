"""Causal attention over packed examples, registered with Transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from zo_fed.engine.packing import Pack

NAME = "zo_fed_packed"


class PackedAttention:
    """Attention for one pass. Tensors come as `[copies, heads, tokens, head width]`."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Returns `[copies, tokens, heads, head width]`."""
        copies, heads, _, width = query.shape
        mixed = scaled_dot_product_attention(
            self._in_lanes(query),
            self._in_lanes(key),
            self._in_lanes(value),
            self._mask(copies, window),
            scale=scale,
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
            distance = slot[:, None] - slot
            seen = (owners[:, :, None] == owners[:, None, :]) & (distance >= 0)
            if window:
                seen &= distance < window
            mask = torch.where(seen, 0.0, -torch.inf)
            self._masks[copies, window] = mask.repeat(copies, 1, 1)[:, None]
        return self._masks[copies, window]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packed_attention: PackedAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return packed_attention(query, key, value, scaling, sliding_window), None


AttentionInterface.register(NAME, _attend)
