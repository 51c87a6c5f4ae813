"""For --answers=auto: the labels in a participant's own data, before it loads a model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from zo_fed.config.spec import Spec
from zo_fed.protocol import Measurement
from zo_fed.tasks.custom import task_of
from zo_fed.tasks.examples import labels_in_split
from zo_fed.tasks.folders import own_folder
from zo_fed.tasks.sources import splits_of
from zo_fed.tasks.task import TextTask
from zo_fed.tasks.templates import distinct_labels


def list_labels(
    spec: Spec, data_dir: Path | None, ids: Sequence[int], *, serves_all: bool
) -> list[Measurement]:
    task = task_of(spec, "causal" if spec.model_kind == "auto" else spec.model_kind)
    assert isinstance(task, TextTask)
    task = replace(task, marks=("mask", "sep"))  # whichever kind of model it turns out to be

    @cache
    def in_folder(folder: Path | None, split: str) -> list[str]:
        source = folder or task.source
        present = split == "train" or split in splits_of(source)
        return list(labels_in_split(task, source, split)) if present else []

    def of(id: int) -> list[str]:
        if id == spec.num_clients:
            return in_folder(data_dir, "validation")
        own = spec.data_mode == "own"
        folder = (
            own_folder(spec.num_clients, data_dir, id, serves_all=serves_all) if own else data_dir
        )
        scored = in_folder(folder, "validation") if spec.eval_on == "clients" else []
        return [*in_folder(folder, "train"), *scored]

    return [Measurement(client_id=id, labels=distinct_labels(of(id))) for id in ids]
