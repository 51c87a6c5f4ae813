"""What the master knows of its clients' data: each one's share, as it reports it."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from zo_fed.federation.checks import Refusal, printable
from zo_fed.federation.folder import SPLIT, RunFolder
from zo_fed.federation.views import replace
from zo_fed.protocol import Ready
from zo_fed.zo.estimators import Array

log = logging.getLogger(__name__)


class Holdings:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._spec = folder, folder.spec
        self._shares: dict[int, dict[str, Any]] = {}
        self._digest: int | None = None
        self._unwritten = False

    def admit(self, places: Sequence[int], ready: Ready, *, first: bool) -> None:
        """`first` says that no other client is present, whose data this one's could differ from."""
        clients = [place for place in places if place < self._spec.num_clients]
        if not ready.shares and not (
            self._spec.weighting == "examples" and len(places) == len(clients)
        ):
            return
        if len(ready.shares) != len(clients) or not all(
            share.examples and len(share.of_each_label) == len(ready.labels)
            for share in ready.shares
        ):
            raise Refusal("its account of its examples is malformed")
        if not first and self._digest not in (None, ready.data_digest):
            raise Refusal(
                "its training data differ from the other clients', and the run splits one common "
                "data set; for clients with data of their own, start it with --data-mode=own"
            )
        if self._spec.data_mode != "own":
            self._digest = ready.data_digest
        for place, share in zip(clients, ready.shares, strict=True):
            counts = dict(zip(map(printable, ready.labels), share.of_each_label, strict=True))
            record = {"client": place, "examples": share.examples, "labels": counts}
            self._unwritten |= self._shares.get(place) != record
            self._shares[place] = record

    def weights(self, places: Sequence[int]) -> Array:
        equal = self._spec.weighting == "equal"
        return np.array(
            [1 if equal else self._shares[place]["examples"] for place in places], float
        )

    def record(self) -> None:
        """Write the shares if there is news, and keep those of clients that are away."""
        if self._unwritten:
            known = {} if not self._folder.ledger.rounds else self._recorded()
            rows = ",\n".join(
                json.dumps(share) for _, share in sorted((known | self._shares).items())
            )
            replace(self._folder.path / SPLIT, [f"[\n{rows}\n]\n".encode()])
            self._unwritten = False

    def _recorded(self) -> dict[int, Any]:
        try:
            shares = json.loads((self._folder.path / SPLIT).read_bytes())
            return {int(share["client"]): share for share in shares}
        except (OSError, ValueError, TypeError, LookupError):
            return {}  # it is only a view, and each client reports again
