"""The ledger: a run's spec, entries and scores in one SQLite file. See docs/run-folder.md."""

import json
import math
import secrets
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from zo_fed.config.options import Spec
from zo_fed.errors import InputError, StorageError
from zo_fed.protocol import Entry, Score

FORMAT = 1
FILE_NAME = "ledger.sqlite"
# Two seconds of a 64 kbit/s link. A keepalive ping waits behind a page, and must not time out.
PAGE_BYTES = 2**14
_ROUNDS_A_READ = 2000

_SCHEMA = f"""
BEGIN;
CREATE TABLE run (spec TEXT NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE entries (
    round INTEGER PRIMARY KEY, entry BLOB NOT NULL, checksum INTEGER NOT NULL, line TEXT NOT NULL
);
CREATE TABLE scores (round INTEGER PRIMARY KEY, line TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
PRAGMA application_id = {{}};
COMMIT;
"""

# Errors that say nothing about the file's content.
_OF_THE_MACHINE = {
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("FULL", "IOERR", "BUSY", "READONLY", "CANTOPEN", "PERM")
}

Line = dict[str, Any]  # of metrics.jsonl
TOTALS = ("train_seconds", "forward_passes", "bytes_up", "bytes_down")
_OF_A_ROUND, _OF_A_SCORE = ("loss", *TOTALS), ("loss",)


def score_line(round: int, score: Score) -> Line:
    figures = {
        "loss": score.loss,
        **dict(sorted(score.metrics.items())),
        "examples": score.examples,
    }
    return {"event": "eval", "round": round, **figures, **({"cut": score.cut} if score.cut else {})}


class Ledger:
    """Each write is one durable transaction.

    SQLite's default journal is kept over WAL, so that the one file is the whole run, also on a
    network file system.
    """

    def __init__(self, folder: Path, *, create: bool = False) -> None:
        self.path = folder / FILE_NAME
        with self._guard():
            if not (create or self.path.is_file()):
                raise InputError(f"{folder} is not a run folder: it has no {FILE_NAME}")
            if create and not self.path.exists():
                self.path.touch(0o600)
            self._db = sqlite3.connect(self.path, timeout=60)
            try:
                self._check_format(create)
                self.rounds: int = (
                    self._db.execute("SELECT max(round) FROM entries").fetchone()[0] or 0
                )
            except BaseException:
                self._db.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    @cached_property
    def run(self) -> int:
        """A number drawn when the ledger was made."""
        return int(self._one("PRAGMA application_id")) % 2**32

    @property
    def begun(self) -> bool:
        return bool(self._one("SELECT count(*) FROM run"))

    def spec(self) -> Spec:
        with self._guard():
            row = self._db.execute("SELECT CAST(spec AS BLOB), checksum FROM run").fetchone()
        if row is None:
            raise InputError(f"{self.path} holds no run yet")
        if row[0] is None or zlib.crc32(row[0]) != row[1]:
            raise self.damaged("its spec")
        try:
            return Spec.model_validate_json(row[0])
        except ValidationError:
            raise InputError(f"{self.path} has options of a newer zo-fed; upgrade") from None

    def set_spec(self, spec: Spec) -> None:
        text = spec.model_dump_json()
        with self._guard(), self._db:
            self._db.execute("DELETE FROM run")
            self._db.execute("INSERT INTO run VALUES (?, ?)", (text, zlib.crc32(text.encode())))

    def clear_scores(self) -> None:
        with self._guard(), self._db:
            self._db.execute("DELETE FROM scores")

    def append(self, entry: Entry, line: Line) -> None:
        data = entry.SerializeToString()
        with self._guard(), self._db:
            row = (entry.round, data, zlib.crc32(data), json.dumps(line))
            self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", row)
        self.rounds = entry.round

    def page(self, after: int, through: int) -> list[Entry]:
        """The entries that follow round `after`, up to `through` or a page's size."""
        entries: list[Entry] = []
        size = 0
        query = "SELECT entry, checksum FROM entries WHERE round > ? AND round <= ? ORDER BY round"
        with self._guard():
            for data, checksum in self._db.execute(query, (after, through)):
                intact = isinstance(data, bytes) and zlib.crc32(data) == checksum
                if (
                    not intact
                    or (entry := Entry.FromString(data)).round != after + len(entries) + 1
                ):
                    break
                entries.append(entry)
                if (size := size + len(data)) > PAGE_BYTES:
                    break
        if not entries:
            raise self.damaged(f"round {after + 1}")
        return entries

    def entries(self, through: int) -> Iterator[Entry]:
        after = 0
        while after < through:
            yield from (page := self.page(after, through))
            after = page[-1].round

    def add_score(self, line: Line) -> None:
        with self._guard(), self._db:
            self._db.execute("INSERT INTO scores VALUES (?, ?)", (line["round"], json.dumps(line)))

    def checksum(self, round: int) -> int | None:
        found: int | None = self._one("SELECT checksum FROM entries WHERE round = ?", round)
        return found

    def scores(self) -> Iterator[Line]:
        with self._guard():
            for round, line in self._db.execute("SELECT round, line FROM scores ORDER BY round"):
                yield self._parsed(round, line, _OF_A_SCORE)

    def last_scored(self) -> int:
        return int(self._one("SELECT coalesce(max(round), -1) FROM scores"))

    def score_line(self, round: int) -> Line | None:
        line = self._one("SELECT line FROM scores WHERE round = ?", round)
        return None if line is None else self._parsed(round, line, _OF_A_SCORE)

    def round_line(self, round: int) -> Line:
        """A stored round's line; empty for any other round."""
        if not 1 <= round <= self.rounds:
            return {}
        line = self._one("SELECT line FROM entries WHERE round = ?", round)
        return self._parsed(round, line, _OF_A_ROUND)

    def lines(self) -> Iterator[bytes]:
        """Every round's and score's line, as JSON, in the order of rounds."""
        each = (
            "SELECT round, {}, CAST(coalesce(line, '') || x'0a' AS BLOB) FROM {} "
            "WHERE round BETWEEN :first AND :last"
        )
        query = f"{each.format(0, 'entries')} UNION ALL {each.format(1, 'scores')} ORDER BY 1, 2"
        # A few at a time, because a master cannot commit while another process reads.
        for first in range(0, self.rounds + 1, _ROUNDS_A_READ):
            last = min(first + _ROUNDS_A_READ - 1, self.rounds)
            with self._guard():
                rows = self._db.execute(query, {"first": first, "last": last}).fetchall()
            yield from map(itemgetter(2), rows)

    def size_of_lines(self) -> int:
        """The bytes that `lines` gives. Reads the whole file, and raises if rounds are lost."""
        query = "SELECT count(*), total(length(CAST(line AS BLOB)) + 1) FROM "
        with self._guard():
            count, of_rounds = self._db.execute(query + "entries").fetchone()
            of_scores = self._db.execute(query + "scores").fetchone()[1]
        if count != self.rounds:
            raise self.damaged(f"it has {count} of {self.rounds} rounds")
        return int(of_rounds + of_scores)

    def _one(self, query: str, *values: int) -> Any:
        with self._guard():
            row = self._db.execute(query, values).fetchone()
        return row[0] if row else None

    def _parsed(self, round: int, text: str, numbers: tuple[str, ...]) -> Line:
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            line: Line = json.loads(text)
            if line["round"] == round and all(math.isfinite(line[name]) for name in numbers):
                return line
        raise self.damaged(f"the metrics of round {round}")

    def _check_format(self, create: bool) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if (
            create
            and not version
            and not self._db.execute("SELECT 1 FROM sqlite_master").fetchone()
        ):
            self._db.executescript(_SCHEMA.format(secrets.randbits(31)))
        elif version > FORMAT:
            raise InputError(f"{self.path} has format {version}, of a newer zo-fed; upgrade")
        elif version != FORMAT:
            raise InputError(f"{self.path} is not a ledger")

    def damaged(self, part: object) -> InputError:
        return InputError(f"{self.path} is damaged ({part}); restore it from a copy")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot use {self.path}: {error.strerror}") from None
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code not in _OF_THE_MACHINE:
                raise self.damaged(error) from None
            raise StorageError(self.path, error) from None
