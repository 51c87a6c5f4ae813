"""The ledger: a run's spec, pins, entries and scores in one SQLite file. See docs/run-folder.md."""

import json
import math
import secrets
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from zo_fed.errors import InputError, StorageError
from zo_fed.protocol import Entry, Score
from zo_fed.store import format1
from zo_fed.store.files import pack_arrays, replacing, unpack_arrays
from zo_fed.zo.sketches import SKETCH_SIZE, Sketch

FORMAT = 2
FILE_NAME = "ledger.sqlite"
# Two seconds of a 64 kbit/s link. A keepalive ping waits behind a page, and must not time out.
PAGE_BYTES = 2**14
_ROUNDS_A_READ = 2000

_FACTS = "facts (name TEXT PRIMARY KEY, value BLOB NOT NULL, checksum INTEGER NOT NULL)"
_SCHEMA = f"""
BEGIN;
CREATE TABLE {_FACTS};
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
_OF_A_SCORE = ("loss",)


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
            if create and not self.path.exists():
                with replacing(self.path) as draft, closing(sqlite3.connect(draft)) as new:
                    new.executescript(_SCHEMA.format(secrets.randbits(31)))
            if not self.path.is_file():
                raise InputError(f"{folder} is not a run folder: it has no {FILE_NAME}")
            self.path.open("rb").close()  # SQLite would not say why it cannot
            # The simulation's master has a thread of its own, and the two threads take turns.
            self._db = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
        try:
            with self._guard():
                # In this journal mode, only EXTRA makes a commit last through a loss of power.
                self._db.execute("PRAGMA synchronous = EXTRA")
                self._check_format()
            self.rounds: int = self._one("SELECT max(round) FROM main.entries") or 0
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

    # Facts: what is known of the run as a whole.

    def fact(self, name: str) -> Any:
        content = self._blob(name)
        return None if content is None else json.loads(content)

    def spec(self) -> dict[str, Any]:
        if (spec := self.fact("spec")) is None:
            raise self.damaged("its spec") if self.rounds else InputError(f"{self.path} has no run")
        return dict(spec)

    def state(self) -> dict[str, Any]:
        """The method's, after the last round."""
        return unpack_arrays(content) if (content := self._blob("state")) else {}

    def set_facts(self, **facts: object) -> None:
        with self._writing():
            for name, value in facts.items():
                self._set_blob(name, json.dumps(value).encode())

    def clear(self) -> None:
        """Of a ledger without entries: forget a start that was abandoned."""
        with self._writing():
            self._db.execute("DELETE FROM scores")
            self._db.execute("DELETE FROM facts")

    # Entries.

    def append(self, entry: Entry, line: Line, state: dict[str, Any]) -> None:
        data = entry.SerializeToString()
        with self._writing():
            row = (entry.round, data, zlib.crc32(data), json.dumps(line))
            self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", row)
            if state:
                self._set_blob("state", pack_arrays(state))
            else:
                self._db.execute("DELETE FROM facts WHERE name = 'state'")
        self.rounds = entry.round

    def entry(self, round: int) -> Entry:
        return self._read(round - 1, round)[0]

    def page(self, after: int, through: int) -> list[Entry]:
        """The entries that lead from round `after` towards `through`, up to a page's size."""
        if through > after + 1 and (last := self.entry(through)).rule.name == "total":
            return [last]
        return self._read(after, through)

    def entries(self, through: int, after: int = 0) -> Iterator[Entry]:
        while after < through:
            yield from (page := self.page(after, through))
            after = page[-1].round

    def checksum(self, round: int) -> int | None:
        found: int | None = self._one("SELECT checksum FROM entries WHERE round = ?", round)
        return found

    def sketch(self, round: int) -> Sketch:
        """The one that replicas agreed on after that round; empty if none is stored."""
        ending = self.fact("ending") or {}
        found = ending.get("sketch") if ending.get("round") == round else None
        found = found or self.round_line(round + 1).get("base_sketch", [])
        if not isinstance(found, list) or [*map(type, found)] not in ([], [float] * SKETCH_SIZE):
            raise self.damaged(f"the sketch of round {round}")
        return found

    # Metrics.

    def add_score(self, line: Line) -> None:
        with self._writing():
            self._db.execute("INSERT INTO scores VALUES (?, ?)", (line["round"], json.dumps(line)))

    def scores(self) -> list[Line]:
        with self._guard():
            rows = self._db.execute("SELECT round, line FROM scores ORDER BY round").fetchall()
        return [self._parsed(round, line, _OF_A_SCORE) for round, line in rows]

    def comparable_scores(self) -> list[Line]:
        """Where clients score, those on the same clients' rows as the last complete one."""
        scores = self.scores()
        complete = [line for line in scores if not line.get("partial")]
        return [line for line in complete if line.get("clients") == complete[-1].get("clients")]

    def best_round(self) -> int | None:
        """The evaluated one with the highest --best-by or headline, and then the lowest loss."""
        metric = (self.fact("spec") or {}).get("best_by") or self.fact("headline")
        ranked = (
            (0 if metric == "loss" else line.get(metric, 0), -line["loss"], -line["round"])
            for line in self.comparable_scores()
        )
        return None if (best := max(ranked, default=None)) is None else int(-best[2])

    def test_line(self) -> Line | None:
        """The test split's scores, unless further training has found a better round since."""
        line: Line | None = self.fact("test")
        return line if line and line["round"] == self.best_round() else None

    def best_line(self) -> Line | None:
        """With the figures of each class and the confusion matrix, if the task has classes."""
        if (best := self.best_round()) is None:
            return None
        by_class = self.fact("by_class") or {}
        return (self.score_line(best) or {}) | (by_class if by_class.get("round") == best else {})

    def last_scored(self) -> int:
        return int(self._one("SELECT coalesce(max(round), -1) FROM scores"))

    def score_line(self, round: int) -> Line | None:
        line = self._one("SELECT line FROM scores WHERE round = ?", round)
        return None if line is None else self._parsed(round, line, _OF_A_SCORE)

    def round_line(self, round: int) -> Line:
        """A stored round's line; empty for any other round."""
        if not 1 <= round <= self.rounds:
            return {}
        line = self._one("SELECT line FROM main.entries WHERE round = ?", round)
        return self._parsed(round, line, TOTALS)

    def seconds_in_rounds(self) -> float:
        return float(self._one("SELECT total(json_extract(line, '$.seconds')) FROM main.entries"))

    def lines(self) -> Iterator[bytes]:
        """Every round's and score's line, as JSON, in the order of rounds."""
        each = (
            "SELECT round, {}, CAST(coalesce(line, '') || x'0a' AS BLOB) FROM main.{} "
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
        query = "SELECT count(*), total(length(CAST(line AS BLOB)) + 1) FROM main."
        with self._guard():
            count, of_rounds = self._db.execute(query + "entries").fetchone()
            of_scores = self._db.execute(query + "scores").fetchone()[1]
        if count != self.rounds:
            raise self.damaged(f"it has {count} of {self.rounds} rounds")
        return int(of_rounds + of_scores)

    def damaged(self, part: object) -> InputError:
        return InputError(f"{self.path} is damaged ({part}); restore it from a copy")

    def _read(self, after: int, through: int) -> list[Entry]:
        entries: list[Entry] = []
        size = 0
        query = "SELECT entry, checksum FROM entries WHERE round > ? AND round <= ? ORDER BY round"
        with self._guard():
            for data, checksum in self._db.execute(query, (after, through)):
                if not _intact(data, checksum):
                    break
                if (entry := Entry.FromString(data)).round != after + len(entries) + 1:
                    break
                entries.append(entry)
                if (size := size + len(data)) > PAGE_BYTES:
                    break
        if not entries:
            raise self.damaged(f"round {after + 1}")
        return entries

    def _blob(self, name: str) -> bytes | None:
        with self._guard():
            rows = self._db.execute("SELECT value, checksum FROM facts WHERE name = ?", [name])
            found = rows.fetchone()
        if found and not _intact(*found):
            raise self.damaged(f"its {name}")
        return found[0] if found else None

    def _set_blob(self, name: str, value: bytes) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?, ?)", (name, value, zlib.crc32(value)))

    def _one(self, query: str, *values: int) -> Any:
        with self._guard():
            row = self._db.execute(query, values).fetchone()
        return row[0] if row else None

    def _parsed(self, round: int, text: str, numbers: tuple[str, ...]) -> Line:
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            line: Line = json.loads(text)
            if line["round"] == round and all(
                map(math.isfinite, [line.get("loss", 0), *(line[name] for name in numbers)])
            ):
                return line
        raise self.damaged(f"the metrics of round {round}")

    def _check_format(self) -> None:
        self._format = self._one("PRAGMA user_version")
        if self._format > FORMAT:
            raise InputError(f"{self.path} has format {self._format}, of a newer zo-fed; upgrade")
        if self._format < 1:
            raise self.damaged("it is empty, or is not a ledger")
        if self._format == 1:
            with self._db:
                self._db.execute(f"CREATE TEMP TABLE {_FACTS}")
                for name, value in format1.view_as_format_2(self._db, self.path.parent).items():
                    self._set_blob(name, json.dumps(value).encode())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """One transaction. An older format migrates before its first."""
        with self._guard():
            if self._format == 1:
                format1.migrate(self._db, _FACTS)
                self._format = FORMAT
            with self._db:
                yield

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


def _intact(content: object, checksum: object) -> bool:
    return isinstance(content, bytes) and zlib.crc32(content) == checksum
