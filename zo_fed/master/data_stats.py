"""What the master knows of its clients' data: each one's share, as it reports it."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from zo_fed.errors import printable
from zo_fed.protocol import Ready
from zo_fed.protocol.replies import Refusal
from zo_fed.store.files import replace
from zo_fed.store.folder import SPLIT, RunFolder
from zo_fed.zo.terms import Array


class ClientDataStats:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._shares: dict[int, dict[str, Any]] = {}
        self._unwritten = False

    def add(self, ids: Sequence[int], ready: Ready) -> None:
        clients = [id for id in ids if id < self._folder.spec.num_clients]
        required = self._weighs and len(ids) == len(clients)
        if not (ready.shares or required):
            return
        if len(ready.shares) != len(clients) or not all(
            share.examples and len(share.of_each_label) == len(ready.labels)
            for share in ready.shares
        ):
            raise Refusal("its counts of examples are malformed")
        for id, share in zip(clients, ready.shares, strict=True):
            counts = dict(zip(map(printable, ready.labels), share.of_each_label, strict=True))
            record = {"client": id, "examples": share.examples, "labels": counts}
            self._unwritten |= self._shares.get(id) != record
            self._shares[id] = record

    def weights(self, ids: Sequence[int]) -> Array:
        if not self._weighs:
            return np.ones(len(ids))
        return np.array([self._shares[id]["examples"] for id in ids], float)

    def write(self) -> None:
        """Write the shares if there is news, and keep those of clients that are away."""
        if self._unwritten:
            shares = (self._written() if self._folder.ledger.rounds else {}) | self._shares
            rows = ",\n".join(json.dumps(shares[id]) for id in sorted(shares))
            replace(self._folder.path / SPLIT, [f"[\n{rows}\n]\n".encode()])
            self._unwritten = False

    @property
    def _weighs(self) -> bool:
        """With secure aggregation, the clients weight their own reports."""
        return (
            self._folder.spec.weighting == "examples" and not self._folder.spec.secure_aggregation
        )

    def _written(self) -> dict[int, Any]:
        try:
            shares = json.loads((self._folder.path / SPLIT).read_bytes())
            return {int(share["client"]): share for share in shares}
        except (OSError, ValueError, TypeError, LookupError):
            return {}  # it is only a view, and each client reports again
