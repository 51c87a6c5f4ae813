"""Learning curves, each run once through `zo-fed simulate` and kept in results/curves.json."""

import json
import random
import tempfile
from itertools import accumulate
from pathlib import Path

from benchmarks.fixtures import write_split
from benchmarks.runs import train
from zo_fed.tasks.catalog import SST2
from zo_fed.tasks.rows import Rows

STORE = Path(__file__).parent / "results" / "curves.json"
COLUMNS = ("round", "forward_passes", "seconds", "loss", "accuracy")


def stored() -> dict[str, list[dict]]:
    rows = json.loads(STORE.read_text()) if STORE.exists() else {}
    return {name: [dict(zip(COLUMNS, row, strict=True)) for row in rows[name]] for name in rows}


def keep(name: str, points: list[dict]) -> None:
    STORE.parent.mkdir(exist_ok=True)
    lines = [
        f"{json.dumps(key)}: {json.dumps([[round(p[c], 4) for c in COLUMNS] for p in curve])}"
        for key, curve in sorted((stored() | {name: points}).items())
    ]
    STORE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def curve(name: str, **options) -> list[dict]:
    """A point for each evaluation. `seconds` are those of the rounds so far, without scoring."""
    if name not in stored():
        print(f"Running: {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            run = train("simulate", Path(scratch), **options)
        seconds = [0, *accumulate(line["seconds"] for line in run.rounds)]
        keep(name, [score | {"seconds": seconds[score["round"]]} for score in run.scores])
    return stored()[name]


def read_split(data: Path, split: str) -> list[tuple[str, int]]:
    return [(row.texts["sentence"], row.target) for row in Rows(SST2, split, data, None)]


def tuning_slice(data: Path, folder: Path) -> Path:
    """SST-2's training split, with 600 of its long rows as validation and their phrases gone."""
    rows = read_split(data, "train")
    held_out = random.Random(0).sample([row for row in rows if len(row[0].split()) >= 14], 600)
    joined = "\n".join(sentence for sentence, _ in held_out)
    write_split(folder, "train", [row for row in rows if row[0] not in joined])
    write_split(folder, "validation", held_out)
    return folder
