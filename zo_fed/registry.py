"""Add choices to options. Each function imports only what it needs, so a master stays light."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

import numpy as np

from zo_fed.config.local import Local
from zo_fed.config.section import Section, flag
from zo_fed.config.spec import Spec
from zo_fed.errors import InputError
from zo_fed.methods.method import Method
from zo_fed.methods.table import METHODS
from zo_fed.objectives.options import OBJECTIVES, RewardFunction
from zo_fed.stages.aggregators import AGGREGATORS, Aggregator
from zo_fed.tasks.options import DATASETS
from zo_fed.zo.estimators import ESTIMATORS, Estimator
from zo_fed.zo.scalings import SCALINGS, Scaling
from zo_fed.zo.tables import PERTURBATIONS, Perturbation

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from zo_fed.tasks.task import ModuleTask, TextTask


def register_method(name: str, method: type[Method]) -> None:
    """Add a choice to `--method`.

    Args:
        name: The name that `--method` will take.
        method: A subclass of `zo_fed.methods.Method`, as the built-in methods are.
    """
    if not (isinstance(method, type) and issubclass(method, Method)) or inspect.isabstract(method):
        raise InputError(f'"{name}" should be a subclass of Method, with measure and combine')
    if not issubclass(method.Options, Section):
        raise InputError(f'the Options of "{name}" should be a subclass of Section')
    own, common = method.Options.model_fields, {*Spec.model_fields, *Local.model_fields}
    if taken := sorted(own.keys() & {*common, "config", "help", "file", "command"}):
        raise InputError(f'"{name}" declares {flag(taken[0])}, which every run has; rename it')
    if required := [option for option, field in own.items() if field.is_required()]:
        raise InputError(f'"{name}" should give {flag(required[0])} a default')
    if unknown := sorted(method.defaults.keys() - own.keys() - Spec.model_fields.keys()):
        raise InputError(f'"{name}" has a default for {flag(unknown[0])}, which it does not take')
    METHODS.add(name, method)


def register_reward(name: str, reward: RewardFunction) -> None:
    """Add a choice to `--objective`, to train on a reward instead of the loss.

    Args:
        name: The name that `--objective` will take.
        reward: A function of a row of the data, as a dict, and of the text that the model gave for
            it. It returns a number, and higher is better. Where the model chooses among answers,
            the text is the chosen label.
    """
    OBJECTIVES.add(name, reward)


def register_task(name: str, task: TextTask | ModuleTask) -> None:
    """Add a choice to `--dataset`.

    Args:
        name: The name that `--dataset` will take.
        task: A `TextTask` for a language model, or a `ModuleTask` that brings its own model.
    """
    DATASETS.add(name, task)


def register_aggregator(name: str, aggregator: Aggregator) -> None:
    """Add a choice to `--aggregation`, which combines the clients' reports.

    Args:
        name: The name that `--aggregation` will take.
        aggregator: A function of the slopes `[clients, n]`, the clients' weights `[clients]` and
            `--num-byz`. It returns the combined slopes `[n]`. All arrays are NumPy's.
    """
    AGGREGATORS.add(name, aggregator)


def register_estimator(name: str, estimator: Estimator) -> None:
    """Add a choice to `--grad-estimate-method`, which turns losses into slopes.

    Args:
        name: The name that `--grad-estimate-method` will take.
        estimator: A function `estimator(losses, keys, mu)`. Calling `losses(keys, lengths)` gives
            each example's loss at each length along each direction, as `[keys, examples]`. It may
            probe only the keys that it was given. It returns each example's loss `[examples]` and
            slopes `[directions, examples]`.
    """
    ESTIMATORS.add(name, estimator)


def register_scaling(name: str, scaling: Scaling) -> None:
    """Add a way to scale or mask directions, which a method names in its `Family`.

    Args:
        name: The name that the family will give.
        scaling: A function of the trained tensors' base values by name, and of the family's
            `level`. For each tensor it returns one factor, or a tensor of factors such as a mask.
    """
    SCALINGS.add(name, scaling)


def register_directions(name: str, table: ArrayLike, *, low_rank: bool = False) -> None:
    """Add a choice to `--perturbation`, which is a family of directions.

    Args:
        name: The name that `--perturbation` will take.
        table: One row of numbers, of which every direction is a window. The gradient estimate is
            unbiased if their mean square is 1 and they are uncorrelated with their rotations. A
            run replays only with the same table.
        low_rank: Whether a matrix's direction is a product of two thin factors from the table.
    """
    values = np.array(table, np.float32)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise InputError(f'the table of "{name}" should be one row of finite numbers')
    content = values.tobytes() + bytes([low_rank])
    PERTURBATIONS.add(name, Perturbation(lambda: values, low_rank), content)
