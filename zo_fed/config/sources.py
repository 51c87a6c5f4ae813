"""Read options. A flag beats `ZO_FED_<OPTION>` in the environment, which beats the YAML file."""

import os
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from zo_fed.config.files import read_file
from zo_fed.config.flags import all_fields, choices_of
from zo_fed.config.local import Local
from zo_fed.config.plugins import load_plugins
from zo_fed.config.section import Values, flag, suggestion
from zo_fed.config.spec import Given, check_options, fields_of
from zo_fed.errors import InputError
from zo_fed.methods.table import DEFAULT_METHOD

# Those that say where a run's model is and how to hold it. No other bears on a replay.
REPLAY_OPTIONS = ("large_model", "model_dtype", "device", "device_map", "threads", "plugin")
PREDICT_OPTIONS = (
    *(*REPLAY_OPTIONS, "data_dir", "column_names", "max_new_tokens"),
    *("test_batch_size", "memory_budget", "max_memory"),
)
# Beyond these, numbers overflow the types that PyTorch and the protocol hold them in.
_LARGEST = {int: 2**31 - 1, float: 1e30}


class Written(NamedTuple):
    value: Any
    source: str  # as an error names it
    in_file: bool = False


def load_plugins_of(flags: Values, file: Path | None) -> None:
    """Plugins come first, as they may add options."""
    listed = read_file(file).get("plugin") if file else None
    listed = flags.get("plugin", os.environ.get("ZO_FED_PLUGIN") or listed)
    load_plugins(listed if isinstance(listed, str) else None)


def read_options(
    flags: Values, file: Path | None = None, names: Collection[str] | None = None
) -> tuple[Given, Local]:
    """The options that the flags, the file, and the environment's variables for `names` set."""
    fields = all_fields()
    if unknown := next((name for name in flags if name not in fields), None):
        raise InputError(f"there is no option {unknown}{suggestion(unknown, fields)}")
    written = from_file(read_file(file), file) if file else {}
    return validated(written | over_the_file(flags, fields if names is None else names))


def from_file(options: Values, file: Path) -> dict[str, Written]:
    known = [flag(name)[2:] for name in all_fields()]
    for name, value in options.items():
        if (key := flag(name)[2:]) not in known:
            raise InputError(f"{file}: unknown option {key}{suggestion(key, known)}")
        if isinstance(value, list | dict):
            raise InputError(f"{file}: {key} takes a single value; `zo-fed sweep` takes lists")
    return {name: Written(options[name], f"{file}: {flag(name)[2:]}", True) for name in options}


def over_the_file(flags: Values, names: Collection[str]) -> dict[str, Written]:
    variables = {name: f"ZO_FED_{name.upper()}" for name in names}
    found = {name: Written(os.environ[v], v) for name, v in variables.items() if os.environ.get(v)}
    return found | {name: Written(value, flag(name)) for name, value in flags.items()}


def validated(found: dict[str, Written]) -> tuple[Given, Local]:
    method = str(found["method"].value) if "method" in found else DEFAULT_METHOD
    fields = all_fields() | fields_of(method)  # two methods may give one name different limits
    values = {name: _parsed(name, fields[name], written) for name, written in found.items()}
    values = {name: value for name, value in values.items() if value is not None}
    check_options(values)
    local = Local(**{name: values.pop(name) for name in Local.model_fields if name in values})
    idle = (name for name in values if found[name].in_file and values[name] == fields[name].default)
    return Given(values, frozenset(idle)), local


def _parsed(name: str, field: FieldInfo, written: Written) -> Any:
    """As a JSON value."""
    invalid = f"{written.source}={written.value} is not valid"
    try:
        value = _adapter(field).dump_python(
            _adapter(field).validate_python(written.value), mode="json"
        )
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].replace("Input should", "it should").removeprefix("Value error, ")
        if problem["type"] == "string_pattern_mismatch":
            reason = f"expected: {field.description}"
        hint = suggestion(str(written.value).lower(), choices_of(name, field))
        raise InputError(f"{invalid}: {reason}{hint}") from None
    bounded = any(hasattr(limit, "lt") or hasattr(limit, "le") for limit in field.metadata)
    if not bounded and (largest := _LARGEST.get(type(value))) and abs(value) > largest:
        raise InputError(f"{invalid}: it should be at most {largest}")
    return value


@cache
def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    return TypeAdapter(field.rebuild_annotation(), config=ConfigDict(allow_inf_nan=False))


def check_paths(given: Given, local: Local) -> None:
    """Catch a mistyped path before anything is started or created."""
    model = given.values.get("large_model", "")
    if (model.startswith((".", "/", "~")) or model.count("/") > 1) and not Path(model).is_dir():
        raise InputError(f"--large-model: {model} is not a folder")
    if local.data_dir and not local.data_dir.exists():
        raise InputError(f"--data-dir: {local.data_dir} is not a folder or a file")
