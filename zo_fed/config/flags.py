"""Every option that exists now, plugins' included, as a flag with its line of `--help`."""

import argparse
from collections.abc import Collection
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from zo_fed.config.local import LOCAL_SECTIONS
from zo_fed.config.plugins import REGISTRIES
from zo_fed.config.section import Section, flag
from zo_fed.config.spec import SHARED_SECTIONS
from zo_fed.methods.table import METHODS

# More choices than this are listed after an option's meaning, and not beside its flag.
_MOST_INLINE = 4


def sections() -> dict[str, dict[str, FieldInfo]]:
    """By heading. An option stands under the first that has it."""
    headed: list[tuple[str | None, type[Section]]] = [(s.__doc__, s) for s in SHARED_SECTIONS]
    for name, method in METHODS.items():
        bases = (base for base in method.Options.__mro__[::-1] if issubclass(base, Section))
        headed += [(base.__doc__ or f"With --method={name}", base) for base in bases]
    headed += [(f"{s.__doc__} (each process has its own)", s) for s in LOCAL_SECTIONS]
    groups: dict[str, dict[str, FieldInfo]] = {}
    seen = set()
    for heading, section in headed:
        for name, field in section.model_fields.items():
            if name not in seen:
                groups.setdefault(str(heading).partition("\n")[0], {})[name] = field
            seen.add(name)
    return groups


def all_fields() -> dict[str, FieldInfo]:
    return {name: field for group in sections().values() for name, field in group.items()}


def add_flags(
    parser: argparse.ArgumentParser, names: Collection[str] | None, common: Collection[str]
) -> None:
    """With no `names`, all of them: the `common` ones first, and then the others by topic."""
    topics, every = sections(), all_fields()
    if names is None:
        rest = {h: {n: topics[h][n] for n in topics[h] if n not in common} for h in topics}
        topics = {"The options that most runs need": {n: every[n] for n in common}} | rest
    for heading, fields in topics.items():
        group = parser.add_argument_group(heading)
        for name, field in fields.items():
            if names is not None and name not in names:
                continue
            spellings = [flag(name), f"--{name}"] if name.startswith("rpc_") else [flag(name)]
            value: dict[str, Any] = {"metavar": metavar(name, field)}
            if field.annotation is bool:
                value = {"action": argparse.BooleanOptionalAction}
            help = describe(name, field).replace("%", "%%")
            group.add_argument(*spellings, dest=name, default=argparse.SUPPRESS, help=help, **value)


def describe(name: str, field: FieldInfo) -> str:
    text = field.description or ""
    if field.default is not None and field.annotation is not bool:
        text += f" Default: {field.default}."
    own = [f"{m} ({METHODS[m].defaults[name]})" for m in METHODS if name in METHODS[m].defaults]
    text += f" Methods with their own default: {', '.join(own)}." if own else ""
    choices = choices_of(name, field)
    return f"{text} Choices: {', '.join(choices)}." if len(choices) > _MOST_INLINE else text


def choices_of(name: str, field: FieldInfo) -> list[str]:
    kinds = (field.annotation, *get_args(field.annotation))
    literal = next((kind for kind in kinds if get_origin(kind) is Literal), None)
    return list(REGISTRIES.get(name) or map(str, get_args(literal)))


def metavar(name: str, field: FieldInfo) -> str:
    whole = int in (field.annotation, *get_args(field.annotation))
    if len(choices := choices_of(name, field)) > _MOST_INLINE:
        return "NAME"
    return "|".join(choices) or ("N" if whole else name.split("_")[-1].upper())
