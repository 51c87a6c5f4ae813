"""The options that a new run takes from the layout of its master's --data-dir."""

from pathlib import Path
from typing import Any

from zo_fed.config.spec import Given
from zo_fed.tasks.class_folders import labels_in
from zo_fed.tasks.folders import client_folders, split_files


def with_data_defaults(given: Given, data_dir: Path | None) -> Given:
    if data_dir is None:
        return given
    values, files = given.values, split_files(data_dir)
    found: dict[str, Any] = {}
    if values.get("dataset") == "images":
        found = {} if values.get("labels") else {"labels": labels_in(data_dir)}
        return Given(found | dict(values), given.idle)
    if "train" not in files and any(map(split_files, client_folders(data_dir))):
        found["data_mode"] = "own"
    may_score = values.get("eval_iterations") != 0 and not values.get("dp_epsilon")
    if may_score and "validation" not in files:
        if values.get("data_mode", found.get("data_mode")) == "own":
            found["eval_on"] = "clients"
        elif files.keys() == {"train"}:
            found["hold_out"] = True
    return Given(found | dict(values), given.idle)
