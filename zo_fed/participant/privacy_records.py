"""Find every privacy record that counts against a client's own budget.

An index in the state folder links each record to the keys of its data: the folder's real path, and
a digest of its training files. So data that are moved, copied or edited keep their records. Neither
key depends on the task or on any other option that a master could choose.
"""

import hashlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from zo_fed.config.section import state_folder
from zo_fed.stages.privacy import Mechanism

Use = tuple[Mechanism, int]  # and its number of steps

# A plan is one client in one run. Plans that divide common data have the same `split`.
_SCHEMA = """
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS links (key TEXT, record TEXT, UNIQUE (key, record));
CREATE TABLE IF NOT EXISTS plans (
    record TEXT, plan TEXT, rate REAL, noise REAL, most_steps INTEGER, split TEXT,
    UNIQUE (record, plan)
);
"""
_SECONDS_FOR_OTHERS_TO_JOIN = 600
_MOST_CLIENTS = 10**6


def digest(*facts: object) -> str:
    return hashlib.sha256(repr([str(fact) for fact in facts]).encode()).hexdigest()[:16]


def content_key(folder: Path | None) -> str | None:
    """Of the training files, or else of all files. Sites may well have equal validation files."""
    if folder is None or not folder.exists():
        return None
    every = list(folder.iterdir()) if folder.is_dir() else [folder]
    named = [path for path in every if "train" in path.name.lower()]
    paths = [*named, *(inner for path in named for inner in path.rglob("*"))] or every
    digests = []
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(*sorted(digests)) if digests else None


@contextmanager
def opening_index() -> Iterator["Index"]:
    """One client at a time, so that each sees what those before it may spend."""
    folder = state_folder() / "privacy"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with closing(sqlite3.connect(folder / "index.db", _SECONDS_FOR_OTHERS_TO_JOIN)) as db, db:
        db.executescript(_SCHEMA)
        yield Index(folder, db)


class Index:
    def __init__(self, folder: Path, db: sqlite3.Connection) -> None:
        self.folder, self._db = folder, db

    def link(self, keys: list[str], records: list[Path]) -> list[Path]:
        """These records and all others of these keys. From now on, each key finds them all."""
        names = {self._name(record) for record in records}
        for key in keys:
            found = self._db.execute("SELECT record FROM links WHERE key = ?", (key,))
            names.update(name for (name,) in found)
        pairs = [(key, name) for key in keys for name in names]
        self._db.executemany("INSERT OR IGNORE INTO links VALUES (?, ?)", pairs)
        return [self.folder / name for name in sorted(names) if (self.folder / name).exists()]

    def from_release_0_1(self, data_dir: Path | None, client_id: int | None = None) -> list[Path]:
        """Those were named after --data-dir and --client-id. Without an id, it finds every id's."""
        files = {path.stem: path for path in self.folder.glob(f"{'?' * 16}.sqlite")}
        if not files:
            return []
        ids = range(_MOST_CLIENTS) if client_id is None else [client_id]
        names = (digest(data_dir, each) for each in (None, *ids))
        return [files[name] for name in names if name in files]

    def uses(self, record: Path) -> dict[str, Use]:
        """By plan: what a record has spent or, while a client holds it, what it may come to."""
        try:
            with closing(sqlite3.connect(record, timeout=0)) as db:
                tables = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'plans'").fetchall()
                rows = db.execute("SELECT * FROM plans").fetchall() if tables else []
        except sqlite3.OperationalError as error:
            query = "SELECT plan, rate, noise, most_steps FROM plans WHERE record = ?"
            rows = self._db.execute(query, (self._name(record),)).fetchall()
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not rows:
                raise
        return {plan: (Mechanism(rate, noise), steps) for plan, rate, noise, steps in rows}

    def reserve(self, record: Path, at_most: dict[str, Use], plan: str, split: str | None) -> None:
        """Note what the record may come to while `plan` runs."""
        name = self._name(record)
        self._db.executemany(
            "INSERT INTO plans VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET most_steps = excluded.most_steps",
            [
                (
                    name,
                    each,
                    mechanism.rate,
                    mechanism.noise,
                    steps,
                    split if each == plan else None,
                )
                for each, (mechanism, steps) in at_most.items()
            ],
        )
        # If the data have changed, the plan's share may now overlap the others'.
        query = "UPDATE plans SET split = NULL WHERE record = ? AND plan = ? AND split IS NOT ?"
        self._db.execute(query, (name, plan, split))

    def on_one_example(self, uses: dict[Path, dict[str, Use]], own_split: str | None) -> list[Use]:
        """What these can cost one example. Of the plans of a split, only one has had it."""
        rows = self._db.execute("SELECT record, plan, split FROM plans")
        splits = {(self.folder / name, plan): split for name, plan, split in rows}
        groups: dict[object, list[Use]] = defaultdict(list)
        for record, plans in uses.items():
            for plan, use in plans.items():
                groups[splits.get((record, plan)) or (record, plan)].append(use)
        return [_worst(group) for split, group in groups.items() if split != own_split]

    def _name(self, record: Path) -> str:
        """Relative if it can be, since a volume may be mounted elsewhere next time."""
        return str(record.name if record.parent == self.folder else record)


def _worst(uses: list[Use]) -> Use:
    """A use that costs at least as much as each of these."""
    rate = max(mechanism.rate for mechanism, _ in uses)
    noise = min(mechanism.noise for mechanism, _ in uses)
    return Mechanism(rate, noise), max(steps for _, steps in uses)
