"""Sets of labels as tables whose sum gives their union, and not who has which.

This is an invertible Bloom lookup table (Goodrich and Mitzenmacher, arXiv:1101.2245). Each label is
added to a few cells that its hash picks. A cell that holds one label alone, however many times,
gives that label, which is then taken out of its other cells.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from zo_fed.tasks.templates import LONGEST_LABEL_BYTES

# Of 256 labels, two share all their cells in about one federation in 100,000.
_PARTS, _CELLS = 4, 256
# Each word has this many bytes of a label or of its hash, which leaves room for a sum.
_WORD_BYTES, _HASH_BYTES = 5, 10
_WORDS = 1 + (_HASH_BYTES + LONGEST_LABEL_BYTES) // _WORD_BYTES
SIZE = _PARTS * _CELLS * _WORDS

Integers = NDArray[np.int64]


def as_table(labels: Iterable[str]) -> Integers:
    table = np.zeros((_PARTS * _CELLS, _WORDS), np.int64)
    for label in labels:
        cells, words = _entry(label.encode().ljust(LONGEST_LABEL_BYTES))
        table[cells] += words
    return table.ravel()


def union_of(total: Integers) -> list[str] | None:
    """None if the sum holds too many labels to be taken apart."""
    table = total.reshape(-1, _WORDS).copy()
    labels: list[str] = []
    waiting = list(range(len(table)))
    while waiting and len(labels) < len(table):
        if (count := (cell := table[waiting.pop()])[0]) > 0 and not (cell % count).any():
            parts = (int(word).to_bytes(8, "little", signed=True) for word in cell[1:] // count)
            padded = b"".join(part[:_WORD_BYTES] for part in parts)[_HASH_BYTES:]
            cells, words = _entry(padded)
            if np.array_equal(count * words, cell):
                table[cells] -= count * words
                labels.append(padded.decode(errors="replace").rstrip())
                waiting += cells
    return None if table.any() else labels


def _entry(padded: bytes) -> tuple[list[int], Integers]:
    digest = hashlib.sha256(padded).digest()
    content = digest[-_HASH_BYTES:] + padded
    starts = range(0, len(content), _WORD_BYTES)
    words = [int.from_bytes(content[at : at + _WORD_BYTES], "little") for at in starts]
    return [part * _CELLS + digest[part] for part in range(_PARTS)], np.array([1, *words], np.int64)
