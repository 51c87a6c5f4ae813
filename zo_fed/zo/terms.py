"""The words in which a method describes an update, and the ledger stores it. None needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from zo_fed.zo.addresses import keys_at

Array = NDArray[np.float64]

# All that sets a direction apart within its family: its key, the key of its right factors if it
# has low rank, the number of the one tensor that it lies in (or -1 for all of them), and its grid's
# depth (or 0 if it is in no grid).
KEY = np.dtype(
    [("key", np.uint64), ("right", np.uint64), ("tensor", np.int32), ("depth", np.int32)]
)
DirectionKeys = NDArray[np.void]

# In one entry. With their addresses they fit a message, and a replica's memory for applying them.
MOST_TERMS = 2**18
# The depth of the last trained matrix.
DEEPEST = 1000


@dataclass(frozen=True)
class Family:
    """The kind of a run's directions."""

    # One of --perturbation's choices, with its rank if it has a low one.
    perturbation: str = "gaussian"
    rank: int = 1
    # The tensors that directions lie in, unless --trainable is given: all, "upper-matrices" or
    # "upper-outputs". The last also narrows --trainable to the matrices of linear layers.
    tensors: str = ""
    # The name of a function of the base weights that scales or masks them, and its argument.
    scaling: str = ""
    level: float = 0.0


@dataclass(frozen=True)
class Rule:
    """How an entry's steps change the weights.

    With "sgd" and "adam", each step's terms sum to a gradient for that optimiser of `torch.optim`.
    With "total", the weights are the base weights plus the terms, so no earlier entry is needed.
    With "weights", an entry has no terms, and the run folder keeps the weights themselves.
    """

    name: Literal["sgd", "adam", "total", "weights"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    # If set, directions are divided, entry by entry, by the root of a running mean of the squared
    # gradient of each round's last step. This is that mean's smoothing.
    preconditioning: float | None = None

    @property
    def state_bytes(self) -> int:
        """What a replica keeps for each trained parameter, beside its value."""
        tensors = 2 if self.name == "adam" else 1 if self.momentum else 0
        return 4 * (tensors if self.preconditioning is None else tensors + 1)


class Directions:
    """Some of the directions at an address, such as "direction/7/0". Every replica has the same.

    `which` is their count, or their indices. Low-rank directions take their right factors from
    `right_address`, if there is one. With `tensor`, they lie in that one of the trained tensors,
    counted in the order of their names.
    """

    def __init__(
        self,
        address: str,
        which: int | ArrayLike,
        *,
        right_address: str = "",
        tensor: int | None = None,
    ) -> None:
        self.address, self.right_address, self.tensor = address, right_address, tensor
        self.indices = np.asarray(
            range(which) if isinstance(which, int | np.integer) else which, np.uint32
        )

    def __len__(self) -> int:
        return len(self.indices)

    def keys(self, seed: int) -> DirectionKeys:
        keys = np.zeros(len(self), KEY)
        keys["key"] = keys["right"] = keys_at(self.indices, seed, self.address)
        if self.right_address:
            keys["right"] = keys_at(self.indices, seed, self.right_address)
        keys["tensor"] = -1 if self.tensor is None else self.tensor
        return keys


class Grid(Directions):
    """The outer products of `rows` output vectors and `columns` input vectors, row by row.

    They lie in one trained matrix, and need a family of rank 1. `depth` chooses that matrix without
    knowing the model: it runs evenly from 1 for the first to `DEEPEST` for the last.
    """

    def __init__(self, address: str, rows: int, columns: int, depth: int) -> None:
        super().__init__(address, rows * columns)
        self.rows, self.columns, self.depth = rows, columns, depth

    def keys(self, seed: int) -> DirectionKeys:
        keys = np.zeros(len(self), KEY)
        keys["key"] = keys_at(self.indices // self.columns, seed, self.address, "outputs")
        keys["right"] = keys_at(self.indices % self.columns, seed, self.address, "inputs")
        keys["depth"] = self.depth
        return keys


@dataclass(frozen=True)
class Terms:
    """The sum of some directions, each times its coefficient."""

    directions: Directions
    coefficients: Array

    def __post_init__(self) -> None:
        if np.shape(self.coefficients) != (len(self.directions),):
            shape = np.shape(self.coefficients)
            raise ValueError(
                f"{len(self.directions)} directions have coefficients of shape {shape}"
            )


def flattened(step: Sequence[Terms], seed: int) -> tuple[DirectionKeys, Array]:
    """The keys and coefficients of all of a step's terms."""
    keys = [np.empty(0, KEY), *(terms.directions.keys(seed) for terms in step)]
    return np.concatenate(keys), np.concatenate([[], *(terms.coefficients for terms in step)])
