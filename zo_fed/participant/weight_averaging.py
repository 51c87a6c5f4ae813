"""Rounds of a method whose clients send weights. One process is every client and the server.

Its entries hold no terms. The run folder keeps the weights of some rounds, and any other round is
trained again from the nearest before it.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from zo_fed.errors import InputError, StorageError, first_line
from zo_fed.methods.method import Plan, WeightMethod
from zo_fed.participant.client import Client, NotFinite, Workspace
from zo_fed.participant.replica import Replica
from zo_fed.protocol import Entry, Measurement
from zo_fed.store.files import replacing
from zo_fed.zo.terms import Family

# By tensor, then by name.
ServerState = defaultdict[str, dict[str, Tensor]]


def kept_weights(run: Path) -> dict[int, Path]:
    files = (run / "weights").glob("round-[0-9]*.safetensors")
    return {int(file.stem.removeprefix("round-")): file for file in files}


def load_weights(file: Path, replica: Replica) -> ServerState:
    state: ServerState = defaultdict(dict)
    try:
        tensors = load_file(file, str(replica.hardware.device))
        for name, weight in replica.trained(Family().tensors).items():
            weight.data.copy_(tensors.pop(name))
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(f"{file} is damaged ({first_line(error)}); restore or delete it") from None
    for key, tensor in tensors.items():
        name, _, own = key.rpartition("/")
        state[name][own] = tensor.clone()
    return state


class WeightAveraging:
    def __init__(self, workspace: Workspace, run: Path) -> None:
        assert isinstance(workspace.method, WeightMethod)
        self._workspace, self._method, self._run = workspace, workspace.method, run
        self._replica, self._spec = workspace.replica, workspace.spec
        self._weights = self._replica.trained(Family().tensors)
        self._size = sum(weight.numel() for weight in self._weights.values())
        self._state: ServerState = defaultdict(dict)
        self._queued: list[Entry] = []
        # The mean change of the round under way, and its clients' measurements.
        self._trained: tuple[dict[str, Tensor], dict[int, Measurement]] | None = None

    def measure(self, plan: Plan, client_id: int) -> Measurement:
        """Nobody can stand in here, for an entry does not say who did."""
        self._trained = self._trained or self._train(plan)
        failed = Measurement(client_id=client_id, outcome=Measurement.NOT_FINITE)
        return self._trained[1].get(client_id, failed)

    def queue(self, entries: Iterable[Entry]) -> None:
        self._queued += entries

    def write(self) -> None:
        entries, self._queued, replica = self._queued, [], self._replica
        kept = kept_weights(self._run) if entries and not self._trained else {}
        if latest := max((entry.round for entry in entries if entry.round in kept), default=0):
            self._state, replica.round = load_weights(kept[latest], replica), latest
        for entry in (entry for entry in entries if entry.round > latest):
            changes, _ = self._trained or self._train(Plan(entry.round, entry.lr))
            for name, change in changes.items():
                self._method.apply(self._weights[name].data, change, self._state[name], self._size)
            replica.round, self._trained = entry.round, None

    def keep(self, also: Iterable[int | None]) -> None:
        """Put this round's weights into the run folder, and delete all others but `also`."""
        round, kept = self._replica.round, kept_weights(self._run)
        if round and round not in kept:
            tensors = {name: weight.data for name, weight in self._weights.items()}
            for name, state in self._state.items():
                tensors |= {f"{name}/{own}": tensor for own, tensor in state.items()}
            with replacing(file := self._run / f"weights/round-{round}.safetensors") as draft:
                try:
                    save_file(tensors, draft)
                except SafetensorError as error:
                    raise StorageError(file, first_line(error)) from None
        for earlier in {old for old in kept if old < round} - {*also}:
            kept[earlier].unlink()

    def _train(self, plan: Plan) -> tuple[dict[str, Tensor], dict[int, Measurement]]:
        spec, ids = self._spec, self._spec.sampled(plan.round)
        shares = self._workspace.shares
        counts = [len(shares.of(id)[1]) if spec.weighting == "examples" else 1 for id in ids]
        mean = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        measured = {}
        for id, count in zip(ids, counts, strict=True):
            try:
                changes = self._method.change(client := Client(self._workspace, id, plan))
            except NotFinite:
                return mean, {}
            for name, change in changes.items():
                mean[name].add_(change, alpha=count / sum(counts))
            measured[id] = client.measurement()
            measured[id].weight_bytes = 4 * self._size
        return mean, measured
