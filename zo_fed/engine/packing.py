"""Lay a batch out without padding.

Everything but attention sees one row of real tokens. In a causal model, a prefix that examples
share, such as a start token, stands there once. Attention gathers the tokens into lanes: equally
long rows that each hold a few whole examples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from zo_fed.tasks.batches import Answers, Example, pooling_of

# Attention kernels are much faster on whole vectors: 32 columns take 60% of the time of 31.
_LANE_MULTIPLE = 16
# Sizes are rounded up to these when few distinct shapes matter more than a little padding.
_TOKEN_BUCKET, _LANE_BUCKET = 128, 8


@dataclass(frozen=True)
class Pack:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: Tensor  # [tokens]: 1 in the second text of a pair
    lanes: Tensor  # [lanes, length]: which token stands in each slot
    owners: Tensor  # [lanes, length]: whose example it is, or -1
    slots: Tensor  # [tokens]: a slot that holds the token, counted through all lanes
    reads: Tensor  # [examples * reads]: the tokens at which the loss reads logits
    targets: Tensor  # [examples, reads]; -1 where an example has fewer reads
    counted: Tensor  # which of `reads` have a target
    answers: Tensor | None  # the tokens whose logits it reads; None for all
    pooling: Tensor | None  # [answers, those tokens], if an answer's logit is a mean of several
    contexts: Tensor  # [examples, length]: the tokens that an example's first read sees, then -1
    causal: bool

    def of_answers(self, logits: Tensor) -> Tensor:
        """From the logits of the answers' tokens to those of the answers."""
        return logits if self.pooling is None else logits @ self.pooling.T

    def of_reads(self) -> "Pack":
        """The counted reads, as if they were all the tokens."""
        at, all = (
            self.reads[self.counted],
            torch.arange(len(self.counted), device=self.reads.device),
        )
        own = {name: getattr(self, name)[at] for name in ("tokens", "positions", "segments")}
        return replace(self, **own, reads=all, counted=all)


def pack(
    examples: Sequence[Example],
    answers: Answers | None,
    device: torch.device,
    bucketed: bool,
    causal: bool = True,
) -> Pack:
    length = _round_up(max(len(example.tokens) for example in examples), _LANE_MULTIPLE)
    starts, lane_count = _fill_lanes([len(example.tokens) for example in examples], length)
    if bucketed:
        lane_count = _round_up(lane_count, _LANE_BUCKET)
    most_reads = max(len(example.targets) for example in examples)

    lanes, owners = [0] * (lane_count * length), [-1] * (lane_count * length)
    known: dict[tuple[int, int], int] = {}  # (previous token's number, token) to its own number
    rows: list[tuple[int, int, int, int]] = []  # token, position, segment, slot
    reads, targets, contexts = [], [], []
    for owner, (example, start) in enumerate(zip(examples, starts, strict=True)):
        number = -1
        for position, (token, segment) in enumerate(
            zip(example.tokens, example.segments, strict=True)
        ):
            number = known.setdefault((number, token), len(rows)) if causal else len(rows)
            if number == len(rows):
                rows.append((token, position, segment, start + position))
            lanes[start + position], owners[start + position] = number, owner
        own, spare = lanes[start : start + len(example.tokens)], most_reads - len(example.targets)
        reads.append([own[position] for position in example.reads] + [number] * spare)
        context = own[: example.reads.start] if causal else own
        contexts.append(context + [-1] * (length - len(context)))
        targets.append([*example.targets] + [-1] * spare)
    if bucketed:
        rows += rows[:1] * (-len(rows) % _TOKEN_BUCKET)

    def tensor(values: object) -> Tensor:
        return torch.tensor(values).to(device, non_blocking=True)

    tokens, positions, segments, slots = map(tensor, zip(*rows, strict=True))
    answer_tokens, pooling = pooling_of(answers) if answers else (None, None)
    return Pack(
        tokens,
        positions,
        segments,
        tensor(lanes).view(-1, length),
        tensor(owners).view(-1, length),
        slots,
        tensor(reads).flatten(),
        tensor(targets),
        tensor([at for at, target in enumerate(chain(*targets)) if target >= 0]),
        None if answer_tokens is None else tensor(answer_tokens),
        None if pooling is None else tensor(pooling),
        tensor(contexts),
        causal,
    )


def _fill_lanes(sizes: list[int], length: int) -> tuple[list[int], int]:
    """Each example's first slot, and the number of lanes. Best fit, longest first."""
    starts, count = [0] * len(sizes), 0
    with_room: list[list[int]] = [[] for _ in range(length + 1)]  # next free slots, by room left
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = sizes[index]
        room = next((room for room in range(size, length) if with_room[room]), length)
        if room == length:
            with_room[length].append(count * length)
            count += 1
        starts[index] = with_room[room].pop()
        with_room[room - size].append(starts[index] + size)
    return starts, count


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
