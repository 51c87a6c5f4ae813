"""The small languages of --prompt, --answers, --labels and the like."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import date
from functools import cache
from string import Formatter

MOST_LABELS = 256
# Of one that --answers=auto finds. So all labels together fit into a message.
LONGEST_LABEL_BYTES = 100
# How spreadsheets and data frames write a whole number: 1.0, or 1.00E+00.
_AS_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,14})\.0+|-?[0-9](\.[0-9]+)?e\+0[0-9]")


@cache
def parse_template(template: str) -> tuple[tuple[str, str | None], ...]:
    """Each literal text, with the column that follows it. Nothing in braces is ever evaluated."""
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        raise ValueError("it has a brace without a partner; write a plain one twice") from None
    if any(column == "" or form or conversion for _, column, form, conversion in parts):
        raise ValueError("braces hold a column's name alone; write a plain brace twice")
    return tuple((text, column and column.strip().lower()) for text, column, *_ in parts)


def columns_of(template: str) -> list[str]:
    return [column for _, column in parse_template(template) if column]


def fill(template: str, texts: Mapping[str, str]) -> tuple[str, dict[str, range]]:
    """The text, and where in it each column's value stands."""
    filled, spans = "", {}
    for text, column in parse_template(template):
        filled += text
        if column:
            spans[column] = range(len(filled), len(filled) + len(texts[column]))
            filled += texts[column]
    return filled, spans


def marks_in(
    template: str, texts: Mapping[str, str], names: Collection[str]
) -> list[tuple[int, str]]:
    """Where these names stand in the filled text, if they take no room there."""
    length, marks = 0, []
    for text, column in parse_template(template):
        length += len(text)
        if column and column in names:
            marks.append((length, column))
        elif column:
            length += len(texts[column])
    return marks


def parse_list(text: str) -> list[str]:
    """Comma-separated items. One that has a comma stands in double quotes, as in CSV."""
    try:
        [items] = csv.reader([text.replace("\n", " ")], skipinitialspace=True)
    except csv.Error as error:
        raise ValueError(str(error).partition(" - ")[0]) from None
    return [item.strip() for item in items]


def join_list(items: Iterable[object]) -> str:
    csv.writer(text := io.StringIO()).writerow(items)
    return text.getvalue().removesuffix("\r\n")


def parse_answers(text: str) -> dict[str, str]:
    """From "neg=bad,pos=good" to each label's answer."""
    pairs = [[side.strip() for side in pair.split("=", 1)] for pair in parse_list(text)]
    if not 2 <= len(pairs) <= MOST_LABELS or not all(len(p) == 2 and all(p) for p in pairs):
        raise ValueError(f"expected auto, or 2 to {MOST_LABELS} pairs, as in neg=bad,pos=good")
    labels, answers = zip(*pairs, strict=True)
    if len(set(map(spelling, labels))) < len(pairs) or len(set(answers)) < len(pairs):
        raise ValueError("a label or an answer is there twice")
    return dict(zip(labels, answers, strict=True))


def parse_labels(text: str) -> list[str]:
    labels = parse_list(text)
    if not (2 <= len(labels) <= MOST_LABELS and all(labels)):
        raise ValueError(f"expected 2 to {MOST_LABELS} labels, as in cat,dog")
    if len(set(map(spelling, labels))) < len(labels):
        raise ValueError("a label is there twice")
    return labels


def join_labels(labels: Iterable[str]) -> str:
    """As --labels has them."""
    return join_list(parse_labels(join_list(labels)))


def distinct_labels(written: Iterable[str]) -> list[str]:
    """One spelling of each, in an order that does not depend on who has which."""
    found: dict[str, str] = {}
    for text in sorted(" ".join(each.split()) for each in written):
        key = spelling(text)
        found.setdefault(key, key if key.removeprefix("-").isdecimal() else text)
    return [found[key] for key in sorted(found, key=lambda k: (k.isdecimal() and len(k), k))]


def parse_weights(text: str) -> dict[str, float]:
    """From "fraud=5,other=0.5" to those labels' weights."""
    pairs = [pair.rpartition("=") for pair in parse_list(text)]
    with suppress(ValueError):
        weights = {label.strip(): float(number) for label, _, number in pairs}
        if weights and all(label and 0.1 <= weights[label] <= 100 for label in weights):
            return weights
    raise ValueError("expected balanced, or weights from 0.1 to 100 such as fraud=5,other=1")


def literal(text: str) -> str:
    """The template that gives this text."""
    return text.replace("{", "{{").replace("}", "}}")


def spelling(label: str) -> str:
    """The same for each way to write a label: in any case, and 1 as 1.0. 1.10 is not 1.1."""
    text = " ".join(label.lower().split())
    if _AS_FLOAT.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    return text


def iso_date(day: object) -> str:
    """From text, or from the date that YAML makes of it."""
    try:
        return date.fromisoformat(str(day)).isoformat()
    except ValueError:
        raise ValueError("expected a date such as 2026-01-31") from None
