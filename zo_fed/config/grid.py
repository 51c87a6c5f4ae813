"""A sweep's file: a config in which a list gives a run for each of its values."""

import hashlib
import math
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from zo_fed.config.files import by_option, read_file
from zo_fed.config.flags import all_fields
from zo_fed.config.local import Local
from zo_fed.config.plugins import load_plugins
from zo_fed.config.section import Values, flag
from zo_fed.config.sources import from_file, over_the_file, validated
from zo_fed.config.spec import Given
from zo_fed.errors import InputError

# A list of sets of options, for those that vary together. Each is crossed with the rest.
CASES = "cases"
MOST_RUNS = 10_000


def read_grid(file: Path, flags: Values) -> tuple[dict[str, tuple[Given, Local]], Path]:
    """Each run's options, checked, by the name of its folder, seed by seed; and their folder."""
    if not (shared := read_file(file)):
        raise InputError(f"{file} is empty; a sweep needs lines such as `seed: [1, 2, 3]`")
    listed = shared.pop(CASES, [{}])
    if not (listed and isinstance(listed, list) and all(isinstance(c, dict) for c in listed)):
        raise InputError(f"{file}: {CASES} should be a list of `- option: value`")
    cases = [by_option(case, file) for case in listed[: MOST_RUNS + 1]]
    sizes = (math.prod(map(len, _axes(shared | case, file).values())) for case in cases)
    if sum(sizes) > MOST_RUNS:
        raise InputError(f"{file} has over {MOST_RUNS:,} runs")

    runs, seeds, plugins = {}, {}, None
    points: dict[str, Values] = {}
    overrides = over_the_file(flags, all_fields())
    for case in cases:
        for point in _points(shared | case, file):
            # A flag or a variable beats a list, whose runs are then one.
            point |= {name: written.value for name, written in overrides.items()}
            own = ["label"] if "label" in case else case
            varied = {name: point[name] for name in (*own, *_axes(shared | case, file))}
            if points.setdefault(_name(varied), point) != point:
                raise InputError(f"{file}: two cases have the label {point['label']}")
            if "output_dir" in (*case, *varied):
                raise InputError(f"{file}: a sweep has one output-dir, which holds all its runs")
            try:
                if point.get("plugin") != plugins:
                    load_plugins(plugins := str(point.get("plugin") or ""))
                given, local = runs[_name(varied)] = validated(from_file(point, file) | overrides)
                (spec := given.resolve()).check_with(local)
            except InputError as error:
                raise InputError(f"{error} (in {_name(varied)})" if varied else error) from None
            seeds[_name(varied)] = spec.seed
    in_order = {name: runs[name] for name in sorted(runs, key=seeds.__getitem__)}
    return in_order, local.output_dir or Path("runs", file.stem)


def _axes(options: Values, file: Path) -> dict[str, list[Any]]:
    axes = {name: values for name, values in options.items() if isinstance(values, list)}
    for name, values in axes.items():
        if not values or any(isinstance(value, list | dict) for value in values):
            raise InputError(f"{file}: {flag(name)[2:]} takes a single value, or a list of some")
    return axes


def _points(options: dict[str, Any], file: Path) -> Iterator[dict[str, Any]]:
    axes = _axes(options, file)
    return (options | dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def _name(varied: Values) -> str:
    """The same for the same values, in whatever order the file has them."""
    names = sorted(varied, key=lambda name: (name == "seed", name))
    text = ",".join(f"{flag(name)[2:]}={varied[name]}" for name in names) or "run"
    # Lower case, as some file systems know no other.
    safe = re.sub(r"[^a-z0-9=,.+-]+", "_", text.lower())
    if safe == text and len(text) <= 120:
        return text
    return f"{safe[:120]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
