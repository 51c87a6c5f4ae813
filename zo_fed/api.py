"""The Python interface. `zo_fed` has each of these names."""

import copy
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zo_fed.checkpoints.base_module import save_base
from zo_fed.checkpoints.export import finished_replica
from zo_fed.checkpoints.prediction import Predictor
from zo_fed.checkpoints.replay import Round
from zo_fed.config.local import Local
from zo_fed.config.sources import PREDICT_OPTIONS, REPLAY_OPTIONS, load_plugins_of, read_options
from zo_fed.config.spec import Given
from zo_fed.errors import InputError, explaining_os_errors
from zo_fed.launch import in_memory, simulation
from zo_fed.models.global_settings import restoring_global_settings
from zo_fed.registry import register_task
from zo_fed.report.logs import logging_to, screen
from zo_fed.store.folder import SUMMARY, RunFolder
from zo_fed.store.views import METRICS
from zo_fed.tasks.files import read_records
from zo_fed.tasks.task import ModuleTask
from zo_fed.tasks.templates import join_list

Line = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        folder: The run folder.
        summary: The contents of its `summary.json`.
        rounds: The line of `metrics.jsonl` for each round.
        evaluations: The line of `metrics.jsonl` for each evaluation.
    """

    folder: Path
    summary: dict[str, Any]
    rounds: list[Line]
    evaluations: list[Line]


def simulate(
    config: str | Path | None = None,
    *,
    data: Any = None,
    validation: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    callback: Callable[[Line], object] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Train a whole federation in this process, as `zo-fed simulate` does.

    Args:
        config: A YAML file of options.
        data: The rows, as a `datasets.Dataset`, a `DatasetDict`, a DataFrame or a list of dicts.
            A list of these gives each client its own. Without a validation split, a tenth of the
            training rows is held out. The run folder keeps no copy of them.
        validation: Validation rows for the whole federation, if `data` has none.
        model: A loaded Transformers model to start from, in place of `large_model`. It is not
            changed. The run folder keeps a copy, and `load_model` gives the trained one.
        tokenizer: That model's tokenizer, or its image processor.
        callback: Called with each round's and each evaluation's line of `metrics.jsonl`. If it
            returns `True`, the run ends after the current round.
        quiet: Whether to print nothing.
        **options: Any flag, with underscores, such as `num_clients=8`. `answers` and
            `class_weights` may be dicts, and `labels` and `column_names` lists.
    """
    if not isinstance(config, str | Path | None):
        config, data = None, config
    if not isinstance(options.get("dataset"), str | None):
        data = options.pop("dataset")
    if not isinstance(options.get("large_model"), str | Path | None):
        model = options.pop("large_model")
    if (model is None) != (tokenizer is None) or isinstance(model, str | Path):
        raise InputError(
            "give a loaded model together with its tokenizer, or a name as large_model"
        )
    if (data is None and validation is not None) or (data is not None and "data_dir" in options):
        raise InputError("give the rows either as data and validation, or in data_dir")

    def prepare(folder: RunFolder) -> None:
        folder.keeps_data_dir = data is None
        if model is not None:
            in_memory.use_as_base(folder, model, tokenizer)

    if data is None:
        return _simulate(prepare, config, callback=callback, quiet=quiet, **options)
    implied: dict[str, Any] = {} if config else {"dataset": "custom"}
    if in_memory.is_by_client(data):
        implied |= {"num_clients": len(data), "data_mode": "own"}
    with in_memory.as_data_dir(data, validation) as implied["data_dir"]:
        return _simulate(prepare, config, callback=callback, quiet=quiet, **implied | options)


@restoring_global_settings()
@explaining_os_errors()
def predict(run: str | Path | Run, rows: Any, round: Round = None, **options: Any) -> Any:
    """Add a trained model's predictions to new rows, as `zo-fed predict` does.

    Args:
        run: A `Run`, a run folder, or an export.
        rows: A DataFrame, a `datasets.Dataset`, a list of dicts, or a file's path. If the prompt
            has one column, a list of texts will do.
        round: A number or `"best"`. The default is the last round, or with `patience` the best.
        **options: Such as `device` or `test_batch_size`.

    Returns:
        The rows with a `prediction`, and in classification a `probability_LABEL` for each label.
        They are a DataFrame or a `Dataset` if `rows` is one, and otherwise a list of dicts.
    """
    if unknown := sorted(options.keys() - {*PREDICT_OPTIONS}):
        raise InputError(
            f"predict has no option {unknown[0]}; it takes {', '.join(PREDICT_OPTIONS)}"
        )
    model = Predictor(_folder(run), round, *_options(options, None, PREDICT_OPTIONS))
    if isinstance(rows, str | Path):
        return list(model.predict(read_records(Path(rows), model.table)))
    return in_memory.with_columns(
        rows, model.predict_each(in_memory.records_of(rows)), model.columns
    )


@restoring_global_settings()
@explaining_os_errors()
def load_model(run: str | Path | Run, round: Round = None, **options: Any) -> Any:
    """Rebuild a run's trained model.

    Args:
        run: A `Run`, or a run folder.
        round: A number or `"best"`. The default is the last round, or with `patience` the best.
        **options: A `device`, a `plugin`, or as `large_model` a copy of the base model. An option
            that contradicts the run is refused.

    Returns:
        The model. With LoRA or a prefix it is a PEFT model, unless it is a classifier.
    """
    given, local = _options(options, None, REPLAY_OPTIONS)
    replica = finished_replica(_folder(run), round, given, local, runs=True)
    return replica.learner.finished(torch.float32, merge=False)


def train(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor],
    examples: Any,
    validation: Any = None,
    **options: Any,
) -> Run:
    """Simulate a federation on any PyTorch module, and write the result into that module.

    Args:
        model: The module. It runs in evaluation mode.
        loss: From the model's output and the targets to each example's loss, or to their mean.
            With a Transformers model, it may take either the output or its logits.
        examples: The (input, target) pairs to train on, such as a `torch.utils.data.Dataset`.
        validation: The pairs to score. Without any, the run is not scored.
        **options: Any flag, with underscores; and `callback` and `quiet`, as for `simulate`.
    """
    base, splits = copy.deepcopy(model), {"train": examples, "validation": validation}
    register_task("module", ModuleTask(lambda: copy.deepcopy(base), loss, lambda s, _: splits[s]))

    def keep_base(folder: RunFolder) -> None:
        if not folder.ledger.rounds:
            save_base(base, folder.path)

    unscored: dict[str, Any] = {"eval_iterations": 0} if validation is None else {}
    run = _simulate(keep_base, dataset="module", **options | unscored)
    model.load_state_dict(load_model(run, device=options.get("device", "auto")).state_dict())
    return run


@restoring_global_settings()
@explaining_os_errors()
def _simulate(
    prepare: Callable[[RunFolder], None],
    config: str | Path | None = None,
    *,
    callback: Callable[[Line], object] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    def with_callback(folder: RunFolder) -> None:
        def tell(line: Line) -> None:
            folder.stop_requested |= callback is not None and callback(dict(line)) is True

        folder.views.listeners.append(tell)
        prepare(folder)

    given, local = _options(options, Path(config) if config else None, None)
    with nullcontext() if quiet else logging_to(screen()):
        folder = simulation.simulate(given, local, None, quiet=quiet, prepare=with_callback)
    with (folder / METRICS).open() as file:
        lines = list(map(json.loads, file))
    rounds, scores = ([line for line in lines if line["event"] == e] for e in ("round", "eval"))
    return Run(folder, json.loads((folder / SUMMARY).read_text()), rounds, scores)


def _folder(run: str | Path | Run) -> Path:
    return run.folder if isinstance(run, Run) else Path(run)


def _options(
    options: dict[str, Any], config: Path | None, variables: Collection[str] | None
) -> tuple[Given, Local]:
    typed = {name: _as_typed(name, value) for name, value in options.items()}
    load_plugins_of(typed, config)
    return read_options(typed, config, variables)


def _as_typed(name: str, value: Any) -> Any:
    """As its flag would have it."""
    if isinstance(value, Mapping):
        if name == "answers" and any("=" in str(label) for label in value):
            raise InputError('answers: a label may not have a "="; try answers="auto"')
        return join_list(f"{key}={each}" for key, each in value.items())
    if isinstance(value, list | tuple) and name in ("labels", "column_names"):
        return join_list(value)
    return str(value) if isinstance(value, Path) else value
