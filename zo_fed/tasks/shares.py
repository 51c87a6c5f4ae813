"""Which training examples each client has, and which of them make a step's batch."""

from __future__ import annotations

import heapq
import re
from bisect import bisect_left
from collections import defaultdict
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from zo_fed.errors import InputError
from zo_fed.tasks.batches import Batch, Pairs
from zo_fed.tasks.data import Data
from zo_fed.tasks.files import list_folder
from zo_fed.tasks.options import DataOptions, Kind
from zo_fed.tasks.splits import Numbers, Split
from zo_fed.zo.addresses import choose, generator, shuffle

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


class Shares:
    """`serves_all` says that one process or launcher serves every client from this folder."""

    def __init__(
        self,
        options: DataOptions,
        folder: Path | None,
        tokenizer: Tokenizer | None,
        kind: Kind = "causal",
        *,
        serves_all: bool = False,
    ) -> None:
        self._options, self._folder = options, folder
        self._own_folder = cache(partial(own_folder, options, folder, serves_all=serves_all))
        self.data = cache(lambda folder: Data(options, folder, tokenizer, kind))
        # The rounds in which each client is sampled, among those up to `_listed`.
        self._turns: dict[int, list[int]] = defaultdict(list)
        self._listed = 0

    def of(self, client_id: int) -> tuple[Split, Numbers]:
        """A client's data, and the indices of its examples there."""
        if self._options.data_mode != "own":
            return self.data(self._folder).training, self._partition[client_id]
        split = self.data(self._own_folder(client_id)).training
        return split, np.arange(len(split), dtype=np.int32)

    def batch(self, round: int, client_id: int, step: int) -> Batch | Pairs:
        options, (split, share) = self._options, self.of(client_id)
        size = min(options.train_batch_size, len(share))
        if options.batch_order == "epochs":
            taken = self._turns_before(round, client_id) * options.local_update_steps + step
            # Each epoch leaves out the few examples that would not fill a batch.
            epoch, number = divmod(taken, len(share) // size)
            order = shuffle(len(share), options.seed, "epoch", client_id, epoch)
            picks = order[number * size : (number + 1) * size].tolist()
        else:
            picks = choose(size, len(share), options.seed, "batch", round, client_id, step)
        return split.batch(share[picks].tolist())

    def _turns_before(self, round: int, client_id: int) -> int:
        """It follows from the seed, so a client that starts again goes on where it was."""
        while self._listed < round:
            self._listed += 1
            for id in self._options.sampled(self._listed):
                self._turns[id].append(self._listed)
        return bisect_left(self._turns[client_id], round)

    @cached_property
    def _partition(self) -> list[Numbers]:
        options, split = self._options, self.data(self._folder).training
        order, clients = shuffle(len(split), options.seed, "partition"), options.num_clients
        if len(order) < clients:
            raise InputError(
                f"--num-clients={clients} is more than the {len(order)} training examples"
            )
        if options.split_column:
            owners = _by_group(split.groups, clients, options.split_column)[order]
        elif options.iid:
            owners = np.arange(len(order)) % clients
        elif split.labels is None:
            raise InputError("--no-iid splits by label, and this task has none; see --split-column")
        else:
            owners = _by_dirichlet(
                split.labels[order], clients, options.dirichlet_alpha, options.seed
            )
        ends = np.bincount(owners, minlength=clients).cumsum()
        return list(np.split(order[np.argsort(owners, kind="stable")], ends[:-1]))


def own_folder(
    options: DataOptions, folder: Path | None, client_id: int, *, serves_all: bool
) -> Path | None:
    """Where a client's own data is. No other client may end up with the same rows."""
    paths = list_folder(folder) if folder else []
    names = [path.name for path in paths if re.fullmatch(r"client-[0-9]+", path.name)]
    if folder and names:
        if f"client-{client_id}" not in names:
            raise InputError(
                f"--data-dir: {folder} has {names[0]} but no client-{client_id}; with "
                "--data-mode=own, add a folder of that name with this client's data"
            )
        return folder / f"client-{client_id}"
    if serves_all and options.num_clients > 1:
        raise InputError(
            f"--data-mode=own would give all {options.num_clients} clients the same rows; put each "
            f"one's data into client-0 to client-{options.num_clients - 1} within "
            f"{folder or '--data-dir'}, or pass --data-mode=common"
        )
    return folder


def _by_group(groups: Numbers, clients: int, column: str) -> Numbers:
    """Each example's owner. Whole groups go, largest first, to the client that has least."""
    sizes = np.bincount(groups)
    if len(sizes) < clients:
        raise InputError(
            f"--split-column={column} has {len(sizes)} values, too few for {clients} clients"
        )
    loads, owners = [(0, client) for client in range(clients)], np.zeros(len(sizes), np.intp)
    for group in np.argsort(-sizes, kind="stable"):
        load, owners[group] = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[group]), int(owners[group])))
    return owners[groups]


def _by_dirichlet(labels: Numbers, clients: int, alpha: float, seed: int) -> Numbers:
    """Each example's owner. Each label is divided in proportions drawn from Dirichlet(alpha)."""
    owners = np.zeros(len(labels), np.intp)
    for label in np.unique(labels).tolist():
        rng = generator(seed, "dirichlet", label)
        # The logarithms of gamma variates, which for a small alpha would all underflow.
        logs = (
            np.log(rng.standard_gamma(alpha + 1, clients)) - rng.exponential(size=clients) / alpha
        )
        ends = np.exp(logs - logs.max()).cumsum()
        members = np.flatnonzero(labels == label)
        owners[members] = np.searchsorted(
            ends, (np.arange(len(members)) + 0.5) / len(members) * ends[-1]
        )

    # A client without examples takes one, from those that are beyond their owner's first.
    empty = np.flatnonzero(np.bincount(owners, minlength=clients) == 0)
    spare = np.delete(np.arange(len(owners)), np.unique(owners, return_index=True)[1])
    owners[spare[: len(empty)]] = empty
    return owners
