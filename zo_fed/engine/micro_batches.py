"""Split examples and probes into passes that fit a memory budget and keep every worker busy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from zo_fed.engine.hardware import Hardware

# A pass with fewer tokens spends more on reading the weights than splitting it gains.
_FEWEST_TOKENS = 96


@dataclass(frozen=True)
class Sizes:
    """The bytes that a batch takes in a pass."""

    examples: Sequence[int]  # each example, for each probe
    per_probe: int  # each probe, whatever the examples
    tokens: int


def split(sizes: Sizes, probes: int, hardware: Hardware) -> tuple[list[slice], list[slice]]:
    """Groups of examples and parts of the probes; each pair of them is one pass."""
    workers = hardware.workers
    groups = fitting(sizes.examples, hardware.budget)
    while True:
        largest = max(sum(sizes.examples[group]) for group in groups) + sizes.per_probe
        fewest_parts = -(-probes // max(1, hardware.budget // largest))
        for parts in range(fewest_parts, min(probes, fewest_parts + workers) + 1):
            if _balanced(len(groups) * parts, workers):
                return groups, _even([1] * probes, parts)
        finer = _even(sizes.examples, len(groups) + 1)
        if len(finer) <= len(groups) or sizes.tokens < _FEWEST_TOKENS * len(finer):
            return groups, _even([1] * probes, min(probes, max(fewest_parts, workers)))
        groups = finer


def split_by_examples(
    sizes: Sizes, probes: int, hardware: Hardware
) -> tuple[list[slice], list[slice]]:
    """The same with as few parts as can be, each with room for one more probe."""
    with_all = Sizes([size * probes for size in sizes.examples], 0, sizes.tokens * probes)
    groups, _ = split(with_all, 1, hardware)
    largest = max(sum(sizes.examples[group]) for group in groups) + sizes.per_probe
    room = hardware.budget // largest
    return groups, _even([1] * probes, 1 if room >= probes else -(-probes // max(1, room - 1)))


def with_anchor(part: slice, anchored: bool) -> list[int]:
    """A part's probes. Where rounding is common to the copies of a pass, each has the first too."""
    return [0] * (anchored and part.start > 0) + list(range(part.start, part.stop))


def join_parts(results: Sequence[Tensor], anchored: bool) -> Tensor:
    """Each is `[figures, probes, examples]`, and its first figure is the loss."""
    first, *others = results
    if anchored:
        for other in others:
            other[0, 1:] += first[0, 0] - other[0, 0]
    return torch.cat([first, *(other[:, int(anchored) :] for other in others)], 1)


def _balanced(passes: int, workers: int) -> bool:
    return passes >= 0.9 * workers * -(-passes // workers)


def fitting(sizes: Sequence[int], budget: int) -> list[slice]:
    """Even groups within the budget. An example that is over it alone stands alone."""
    count = -(-sum(sizes) // budget)
    while count < len(sizes):
        groups = _even(sizes, count)
        if all(sum(sizes[group]) <= budget or len(sizes[group]) == 1 for group in groups):
            return groups
        count += 1 + count // 8
    return [slice(index, index + 1) for index in range(len(sizes))]


def _even(sizes: Sequence[int], count: int) -> list[slice]:
    """Up to `count` runs of nearly equal size: each item goes where its middle falls."""
    total = sum(sizes)
    ends = zip(accumulate(sizes), sizes, strict=True)
    runs = [(2 * end - size) * count // (2 * total) for end, size in ends]
    cuts = [index for index in range(1, len(sizes)) if runs[index] != runs[index - 1]]
    return [slice(start, end) for start, end in pairwise([0, *cuts, len(sizes)])]
