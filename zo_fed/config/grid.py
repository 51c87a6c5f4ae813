"""A sweep's file: a config in which a list gives a run for each of its values."""

import hashlib
import math
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from zo_fed.config.names import flag
from zo_fed.config.options import Local, Spec
from zo_fed.config.sources import as_options, from_file, over_the_file, read_yaml, validated
from zo_fed.errors import InputError

# A list of sets of options, for those that vary together. Each is crossed with the rest.
CASES = "cases"
MOST_RUNS = 10_000


def read_grid(file: Path, flags: dict[str, Any]) -> dict[str, tuple[Spec, Local]]:
    """Each run's options, checked, by the name of its folder. They come seed by seed."""
    content = {str(key).lower(): value for key, value in read_yaml(file).items()}
    if not content:
        raise InputError(f"{file} is empty; a sweep needs lines such as `seed: [1, 2, 3]`")
    listed = content.pop(CASES, [{}])
    if not (listed and isinstance(listed, list) and all(isinstance(c, dict) for c in listed)):
        raise InputError(f"{file}: {CASES} should be a list of `- option: value`")
    shared = as_options(content, file, lists=True)
    cases = [as_options(case, file, lists=True) for case in listed[: MOST_RUNS + 1]]
    if sum(math.prod(map(len, _axes(shared | case).values())) for case in cases) > MOST_RUNS:
        raise InputError(f"{file} has over {MOST_RUNS:,} runs")

    runs, overrides = {}, over_the_file(flags)
    for case in cases:
        for point in _points(shared | case):
            # A flag or a variable beats a list, whose runs are then one.
            varied = {name: point[name] for name in (*case, *_axes(shared | case))}
            varied |= {name: overrides[name][0] for name in varied.keys() & overrides}
            if "output_dir" in varied:
                raise InputError(f"{file}: a sweep has one output-dir, which holds all its runs")
            try:
                spec, local = validated(from_file(point, file) | overrides)
                local.check(spec.resolved())
            except InputError as error:
                raise InputError(f"{error}{f' (in {_name(varied)})' * bool(varied)}") from None
            runs[_name(varied)] = spec, local
    return dict(sorted(runs.items(), key=lambda run: run[1][0].seed))


def _axes(options: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: values for name, values in options.items() if isinstance(values, list)}


def _points(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    axes = _axes(options)
    return (options | dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def _name(varied: dict[str, Any]) -> str:
    """The same for the same values, in whatever order the file has them."""
    names = sorted(varied, key=lambda name: (name == "seed", name))
    text = ",".join(f"{flag(name)[2:]}={varied[name]}" for name in names) or "run"
    # Lower case, as some file systems know no other.
    safe = re.sub(r"[^a-z0-9=,.+-]+", "_", text.lower())
    if safe == text and len(text) <= 120:
        return text
    return f"{safe[:120]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
