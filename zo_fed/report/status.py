"""A run's status as text."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from zo_fed.report.tables import of_rounds


def describe(status: Mapping[str, Any]) -> str:
    """Participants in the same state and equally far behind share a row."""
    round, last = status["round"], status["iterations"]
    figures = [f"Round {of_rounds(round, last)}" if last else "No round yet"]
    if round:
        figures += [f"loss {status['loss']:.4f}", f"{status['seconds_a_round']:.3g} s a round"]
    if not status["live"]:
        figures.append("finished" if 0 < last <= round else "its master is not running")
    elif round:
        left = timedelta(seconds=int((last - round) * status["seconds_a_round"]))
        figures.append(f"{left} left")
    lines = [", ".join(figures), *filter(None, [status["waiting"]])]

    alike: dict[tuple[bool, str, int | None], list[Any]] = defaultdict(list)
    for each in status["participants"]:
        alike[each["place"] == "evaluator", each["state"], each["lag"]].append(each["place"])
    if alike:
        lines += ["", f"{'State':<13}{'Rounds behind':<15}Who"]
    for (evaluator, state, lag), ids in alike.items():
        who = "evaluator" if evaluator else f"client{'s' if ids[1:] else ''} {_ranges(ids)}"
        lines.append(f"{state:<13}{'' if lag is None else lag:<15}{who}")
    return "\n".join(lines)


def _ranges(ids: list[int]) -> str:
    """Such as 0, 2, 5-9."""
    members = set(ids)
    starts = [id for id in ids if id - 1 not in members]
    ends = [id for id in ids if id + 1 not in members]
    return ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
