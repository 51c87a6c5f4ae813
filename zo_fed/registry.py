"""Add choices to options. Each function imports only what it needs, so a master stays light."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from zo_fed.config.names import CHOICES
from zo_fed.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from zo_fed.tasks.task import ModuleTask, TextTask
    from zo_fed.zo.aggregators import Aggregator
    from zo_fed.zo.estimators import Estimator

_BUILT_IN = {option: tuple(names) for option, names in CHOICES.items()}


def register_task(name: str, task: TextTask | ModuleTask) -> None:
    """For --dataset."""
    from zo_fed.tasks.catalog import TASKS

    _register("dataset", TASKS, name, task)


def register_aggregator(name: str, aggregator: Aggregator) -> None:
    """For --aggregation."""
    from zo_fed.zo.aggregators import AGGREGATORS

    _register("aggregation", AGGREGATORS, name, aggregator)


def register_estimator(name: str, estimator: Estimator) -> None:
    """For --grad-estimate-method."""
    from zo_fed.zo.estimators import ESTIMATORS

    _register("grad_estimate_method", ESTIMATORS, name, estimator)


def register_directions(name: str, table: ArrayLike, *, low_rank: bool = False) -> None:
    """For --perturbation: directions are windows of `table`, which must never change."""
    import numpy as np

    from zo_fed.zo.directions import FAMILIES, Family

    values = np.array(table, np.float32)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise InputError(f'the table of "{name}" should be one row of finite numbers')
    _register("perturbation", FAMILIES, name, Family(lambda: values, low_rank))


def _register(option: str, table: dict[str, Any], name: str, value: object) -> None:
    # A stored run names what it used, so a built-in name must always mean the same.
    if name in _BUILT_IN[option]:
        raise InputError(f'"{name}" is built in; register yours under another name')
    table[name] = value
    if name not in CHOICES[option]:
        CHOICES[option].append(name)
