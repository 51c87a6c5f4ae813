"""Snapshots of a replica whose entries cannot be folded, so that a restart need not replay all.

A snapshot is only a cache. The master checks it like any replica that joins: by its last entry's
checksum, and by its sketch.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from zo_fed.errors import RunError, first_line
from zo_fed.participant.replica import Replica
from zo_fed.protocol import Entry
from zo_fed.protocol.encoding import family_of, rule_of
from zo_fed.store.files import replacing

log = logging.getLogger(__name__)

# One is written when replaying would take this long, or this many times what writing takes.
REPLAY_SECONDS, _TIMES_THE_WRITING = 10.0, 5


class Snapshots:
    """The replicas of one machine and role share the file."""

    def __init__(self, file: Path, replica: Replica, run: int) -> None:
        self._file, self._replica = file, replica
        self._owner = f"{run}/{replica.learner.pins['weights']}"
        self._replaying, self._writing, self._seen = 0.0, 0.0, self._modified()

    def restore(self) -> Entry | None:
        """Bring a new replica to the snapshot, if there is one. Returns its last entry."""
        replica, weights = self._replica, self._replica.weights
        with suppress(OSError, SafetensorError), safe_open(self._file, "pt") as opened:
            if (facts := opened.metadata() or {}).get("owner") != self._owner:
                return None
            last = Entry.FromString(bytes.fromhex(facts["entry"]))
            replica.prepare(family_of(last), rule_of(last))
            state = self._state(last)
            for key in opened.offset_keys():
                kind, _, name = key.partition("/")
                if kind == "weights":
                    weights.exact[name].copy_(opened.get_tensor(key))
                else:
                    home = weights.exact[name].device
                    state[kind][name] = opened.get_tensor(key).to(home, copy=True)
            replica.round, weights.adam_steps = last.round, int(facts["adam_steps"])
            log.info("Restored round %d from a snapshot", last.round)
            return last
        return None

    @contextmanager
    def applying(self, last: Entry) -> Iterator[None]:
        """Around the applying of the entries up to that one."""
        start = time.perf_counter()
        yield
        if last.rule.name != "adam" and not last.rule.HasField("preconditioning"):
            return
        if self._seen != (modified := self._modified()):  # another replica has written one
            self._seen, self._replaying = modified, 0
        self._replaying += time.perf_counter() - start
        if self._replaying > max(REPLAY_SECONDS, _TIMES_THE_WRITING * self._writing):
            start = time.perf_counter()
            written = self._write(last)
            self._writing = time.perf_counter() - start if written else math.inf

    def discard(self) -> None:
        for file in (self._file, self._file.with_suffix(".lock")):
            with suppress(OSError):
                file.unlink()

    def _write(self, last: Entry) -> bool:
        """Returns whether to go on writing them."""
        state = self._state(last).items()
        tensors = {f"{kind}/{name}": own[name] for kind, own in state for name in own}
        facts = {"owner": self._owner, "entry": last.SerializeToString().hex()}
        facts["adam_steps"] = str(self._replica.weights.adam_steps)
        try:
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            lock = FileLock(self._file.with_suffix(".lock"), timeout=0, mode=0o600)
            with suppress(Timeout), lock, replacing(self._file) as draft:
                save_file(tensors, draft, facts)
                draft.chmod(0o600)
        except (OSError, RunError, SafetensorError) as error:
            log.warning("No more snapshots are kept, so a restart is slow: %s", first_line(error))
            return False
        return True

    def _state(self, last: Entry) -> dict[str, dict[str, Tensor]]:
        weights, space = self._replica.weights, self._replica.space(family_of(last))
        return {
            "weights": {name: weights.exact[name] for name in space.names},
            "momentum": weights.buffers,
            "means": weights.means,
            "squares": weights.squares,
            "preconditioner": space.preconditioner,
        }

    def _modified(self) -> int:
        with suppress(OSError):
            return self._file.stat().st_mtime_ns
        return 0
