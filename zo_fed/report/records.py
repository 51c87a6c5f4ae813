"""Runs as columns of numbers, and the groups of them that differ only in their seed."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from zo_fed.config.section import flag
from zo_fed.zo.terms import Array

State = Literal["finished", "running", "interrupted", "diverged"]
# By name, `[points]` each. Besides its figures, a curve has what had been spent by each point.
Curve = dict[str, Array]
# Runs that differ only in these are repeats. A network that starts from the seed has a fingerprint
# for each.
_BY_RUN = ("seed", "eval_seed", "fingerprint", "template_date")
# What an experiment is. A label names each that differs, even where others tell the runs apart.
_ALWAYS_NAMED = (
    "dataset",
    "large_model",
    "method",
    "lora",
    "objective",
    "optimizer",
    "aggregation",
)
COSTS = ("round", "seconds", "forward_passes", "bytes")
# The keys of an evaluation's line beside the task's metrics.
NOT_METRICS = (
    "event",
    "round",
    "loss",
    "examples",
    "cut",
    "forward_passes",
    "clients",
    "sites",
    "partial",
)


def scalars_of(line: Mapping[str, Any]) -> dict[str, float]:
    """The numbers of a line of metrics.jsonl, by names such as train/loss and eval/accuracy."""
    group = "train" if line["event"] == "round" else "eval"
    return {f"{group}/{name}": v for name, v in line.items() if type(v) in (int, float)}


@dataclass
class Client:
    rounds: int = 0
    seconds: float = 0.0
    timed: int = 0  # those of its rounds that `seconds` is of


@dataclass(frozen=True)
class Record:
    name: str
    state: State
    options: Mapping[str, Any]
    training: Curve
    validation: Curve
    clients: Mapping[int, Client]
    # The scores on the test split, at the round that validation picked.
    test: Mapping[str, Any] | None = None
    # The validation scores of that round, with those of each class and site where it has any.
    best: Mapping[str, Any] | None = None

    @property
    def rounds(self) -> int:
        return len(self.training["round"])


def record_of(
    name: str,
    state: State,
    options: Mapping[str, Any],
    headline: str | None,
    lines: Iterable[Mapping[str, Any]],
    test: Mapping[str, Any] | None = None,
    best: Mapping[str, Any] | None = None,
) -> Record:
    """From a run's lines of metrics, in the order of their rounds."""
    options, scores, losses = dict(options), [], array("d")
    spent = {cost: array("d", [0]) for cost in COSTS}  # from round 0
    clients: dict[int, Client] = defaultdict(Client)
    for line in lines:
        if line["event"] == "eval":
            scores.append(line)
            continue
        losses.append(line.get("loss", np.nan))
        spent["round"].append(line["round"])
        # Unlike train_seconds, this leaves out a simulation's pauses for evaluation.
        spent["seconds"].append(spent["seconds"][-1] + line["seconds"])
        spent["forward_passes"].append(line["forward_passes"])
        spent["bytes"].append(line["bytes_up"] + line["bytes_down"])
        for id in line["clients"]:
            clients[id].rounds += 1
        for id, seconds in zip(line["clients"], line.get("client_seconds", ()), strict=False):
            clients[id].seconds += seconds
            clients[id].timed += 1
        if line.get("calibrated"):  # each seed finds a rate of its own
            options["lr"] = "calibrated"

    training = {cost: np.array(spent[cost][1:]) for cost in COSTS} | {"loss": np.array(losses)}
    validation = {cost: np.array([spent[cost][s["round"]] for s in scores]) for cost in COSTS}
    for figure in filter(None, ("loss", headline)):
        if (scores or figure == "loss") and all(figure in score for score in scores):
            validation[figure] = np.array([score[figure] for score in scores])
    return Record(
        name, state, options, training, validation, dict(sorted(clients.items())), test, best
    )


@dataclass
class Group:
    options: Mapping[str, Any]
    label: str = ""
    records: list[Record] = field(default_factory=list)

    @property
    def sound(self) -> list[Record]:
        """Those that count towards its means."""
        return [record for record in self.records if record.state != "diverged"]


def grouped(records: Sequence[Record]) -> list[Group]:
    groups: dict[str, Group] = {}
    for record in records:
        options = {k: v for k, v in record.options.items() if k not in _BY_RUN and v is not None}
        if options.keys() & {
            "time_budget",
            "pass_budget",
            "patience",
        }:  # which end each seed at its own round
            del options["iterations"]
        groups.setdefault(repr(sorted(options.items())), Group(options)).records.append(record)
    _label(found := list(groups.values()))
    return found


def differing(groups: Sequence[Group]) -> list[str]:
    names = dict.fromkeys(name for group in groups for name in group.options if name != "label")
    return [name for name in names if len({group.options.get(name) for group in groups}) > 1]


def stacked(curves: Sequence[Curve]) -> Curve:
    """As `[curves, points]`, at the rounds that all of them have."""
    rounds = Counter(round for curve in curves for round in curve["round"].tolist())
    common = [round for round, count in rounds.items() if count == len(curves)]
    at = [np.isin(curve["round"], common) for curve in curves]
    return {
        name: np.array([curve[name][own] for curve, own in zip(curves, at, strict=True)])
        for name in curves[0]
        if all(name in curve for curve in curves)
    }


def _label(groups: Sequence[Group]) -> None:
    """By --label, and by as few options as tell apart the groups that have the same."""
    for label in {group.options.get("label") for group in groups}:
        alike = [group for group in groups if group.options.get("label") == label]
        _label_by_options(alike if label else groups, only=alike)
        for group in alike if label else ():
            group.label = f"{label}, {group.label}" if len(alike) > 1 else str(label)


def _label_by_options(groups: Sequence[Group], only: Sequence[Group]) -> None:
    """Options that only follow from a method, say, tell no further groups apart."""
    differ = differing(groups)
    names = [
        name for name in _ALWAYS_NAMED if len({g.options.get(name) for g in groups} - {None}) > 1
    ]
    always = len(names)
    names += [name for name in differ if name not in names]
    for name in reversed(names[always:]):
        rest = [other for other in names if other != name]
        if len({tuple(map(group.options.get, rest)) for group in groups}) == len(groups):
            names = rest
    for group in only:
        own = [name for name in names if name in group.options] or ["method"]
        group.label = ", ".join(f"{flag(name)[2:]}={shown(group.options[name])}" for name in own)


def shown(value: object) -> str:
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
