"""Which training examples each client has, and which of them make a step's batch."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections import defaultdict
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from zo_fed.errors import InputError
from zo_fed.tasks.batches import Batch, Pairs
from zo_fed.tasks.data import Data
from zo_fed.tasks.folders import own_folder
from zo_fed.tasks.options import DataOptions, Kind
from zo_fed.tasks.splits import Numbers, Split
from zo_fed.tasks.templates import parse_weights, spelling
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
        self._own_folder = cache(
            partial(own_folder, options.num_clients, folder, serves_all=serves_all)
        )
        self.data = cache(lambda folder: Data(options, folder, tokenizer, kind))
        self._weighted = cache(self._repeated_by_weight)
        # The rounds in which each client is sampled, among those up to `_listed`.
        self._turns: dict[int, list[int]] = defaultdict(list)
        self._listed = 0

    def of(self, client_id: int) -> tuple[Split, Numbers]:
        """A client's data, and the indices of its examples there."""
        split = self.data(self.folder_of(client_id)).training
        if self._options.data_mode != "own":
            return split, self._partition[client_id]
        return split, np.arange(len(split), dtype=np.int32)

    def folder_of(self, client_id: int) -> Path | None:
        return self._own_folder(client_id) if self._options.data_mode == "own" else self._folder

    def batch(self, round: int, client_id: int, step: int) -> Batch | Pairs:
        options, (split, share) = self._options, self.of(client_id)
        size = min(options.train_batch_size, len(share))
        share = self._weighted(client_id) if options.class_weights else share
        if options.batch_order == "epochs":
            taken = self._turns_before(round, client_id) * options.local_update_steps + step
            # Each epoch leaves out the few examples that would not fill a batch.
            epoch, number = divmod(taken, len(share) // size)
            order = shuffle(len(share), options.seed, "epoch", client_id, epoch)
            picks = order[number * size : (number + 1) * size].tolist()
        else:
            picks = choose(size, len(share), options.seed, "batch", round, client_id, step)
        return split.batch(share[picks].tolist())

    def _repeated_by_weight(self, client_id: int) -> Numbers:
        """A client's examples, each as often as its class weighs against the lightest."""
        (split, share), asked = self.of(client_id), self._options.class_weights
        if split.labels is None or asked is None:
            raise InputError("--class-weights needs a task with labels")
        labels, names = split.labels[share], [spelling(name) for name in split.label_names]
        weights = np.ones(len(names))
        if asked == "balanced":
            weights /= np.bincount(labels, minlength=len(names)).clip(min=1)
        for label, weight in ({} if asked == "balanced" else parse_weights(asked)).items():
            if spelling(label) not in names:
                known = ", ".join(split.label_names)
                raise InputError(f'--class-weights: "{label}" is not one of {known}')
            weights[names.index(spelling(label))] = weight
        # Rounding the running total within each class keeps that class's share exact.
        by_class = np.argsort(labels, kind="stable")
        ends = np.rint(np.cumsum(weights[labels[by_class]] / weights[labels].min()))
        return np.repeat(share[by_class], np.diff(ends, prepend=0).astype(int))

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
