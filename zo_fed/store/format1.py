"""Read a ledger of format 1 as one of format 2, and migrate it.

Temporary tables of the same names hide the file's own, so reading leaves the file as it is.
"""

import json
import sqlite3
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from zo_fed.config.rules import unmet_need
from zo_fed.config.section import Values
from zo_fed.config.spec import fields_of
from zo_fed.methods.format1 import family_and_rule
from zo_fed.protocol import Format1Entry, Row
from zo_fed.protocol.encoding import new_entry

_ENTRIES = """
CREATE TEMP VIEW entries AS
SELECT round, upgraded(entry, checksum) AS entry, crc32(upgraded(entry, checksum)) AS checksum, line
FROM main.entries
"""
_MIGRATION = """
BEGIN;
CREATE TABLE main.{facts};
INSERT INTO main.facts SELECT * FROM temp.facts;
UPDATE main.entries
SET entry = upgraded(entry, checksum), checksum = crc32(upgraded(entry, checksum));
DROP TABLE run;
DROP TABLE temp.facts;
DROP VIEW temp.entries;
PRAGMA user_version = 2;
COMMIT;
"""


def view_as_format_2(db: sqlite3.Connection, folder: Path) -> dict[str, Any]:
    """Returns the facts that format 2 would hold."""
    if (row := db.execute("SELECT CAST(spec AS BLOB), checksum FROM run").fetchone()) is None:
        spec = {}
    elif row[0] is None or zlib.crc32(row[0]) != row[1]:
        raise sqlite3.DatabaseError("its spec")
    else:
        spec = {name: value for name, value in json.loads(row[0]).items() if value is not None}

    @lru_cache(1)
    def upgraded(data: object, checksum: object) -> bytes:
        if not isinstance(data, bytes) or zlib.crc32(data) != checksum:
            raise ValueError("a damaged entry")
        return _upgraded(Format1Entry.FromString(data), spec)

    db.create_function("upgraded", 2, upgraded, deterministic=True)
    db.create_function("crc32", 1, zlib.crc32, deterministic=True)
    db.execute(_ENTRIES)
    return _facts(db, folder, spec) if spec else {}


def migrate(db: sqlite3.Connection, facts_table: str) -> None:
    with db:  # which rolls back after an error
        db.executescript(_MIGRATION.format(facts=facts_table))


def _facts(db: sqlite3.Connection, folder: Path, spec: Values) -> dict[str, Any]:
    # Its spec has the options of every method, and its validation sample followed the seed.
    known = fields_of(spec["method"])
    spec = {**spec, "eval_seed": spec["seed"]}
    own = {n: spec[n] for n in spec if n in known and not unmet_need(n, spec, known)}
    # It loaded even a classifier's checkpoint as a causal model. A plain module ignores this.
    own |= {"model_kind": "causal", "demonstrations": 0}
    own |= {"eval_on": "evaluator", "hold_out": False, "secure_aggregation": False}
    facts: dict[str, Any] = {"spec": own, "pins": {"weights": spec["fingerprint"]}}
    [[rounds, score]] = db.execute(
        "SELECT max(round), (SELECT CAST(line AS BLOB) FROM scores) FROM main.entries"
    )
    headlines = (name for name in ("rouge_l", "f1", "accuracy") if f'"{name}"'.encode() in score)
    facts["headline"] = next(headlines, None) if score else None
    if rounds == spec["iterations"]:
        facts["ending"] = {"round": rounds}
    if (folder / "diverged.txt").exists():
        facts["diverged"] = (folder / "diverged.txt").read_text().strip()
    return facts


def _upgraded(old: Format1Entry, spec: Values) -> bytes:
    """A step's gradient was the mean of slope times direction, in each of its rounds."""
    entry = new_entry(old.round, old.lr, *family_and_rule(spec))
    for index, step in enumerate(old.steps):
        terms = entry.steps.add().terms
        for round, group in [(old.round, step), *((late.round, late) for late in step.late)]:
            row = Row(values=[slope / len(group.slopes) for slope in group.slopes])
            if count := group.count:
                bits = spec["compression_bits"]
                row = Row(codes=group.codes, scale=group.scale / count, count=count, bits=bits)
            if row.ByteSize():
                terms.add(coefficients=row, address=f"direction/{round}/{index}")
    return bytes(entry.SerializeToString())
