"""From a cell's value, as its format has it, to text."""

import math
from contextlib import suppress
from typing import Any

from zo_fed.errors import InputError

# Stands where the text to generate would, in a row that need not have one.
NO_REFERENCE = "-"


class EmptyRow(InputError):
    """It has nothing to learn from. A few such rows are skipped."""


def text_of(where: str, name: str, value: object, verbatim: bool = False) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, str | int | float):
        text = str(value)
        with suppress(UnicodeEncodeError):
            text.encode()  # JSON can spell half of a surrogate pair
            text = text.replace("\r\n", "\n")
            return text if verbatim else text.strip()
    raise InputError(f"{where}: the {name} is not text")


def references_of(where: str, name: str, value: Any, verbatim: bool) -> tuple[str, ...]:
    """One answer or several: as the Hub has SQuAD's and DROP's, or as SQuAD's own file does."""
    if isinstance(value, dict):
        value = value.get("text", value.get("spans"))
    listed = value if isinstance(value, list) else [value]
    texts = [each.get("text") if isinstance(each, dict) else each for each in listed]
    references = tuple(text_of(where, name, text, verbatim) for text in texts)
    if not references or not references[0].strip():
        raise EmptyRow(f"{where}: the {name} is empty, so there is nothing to learn or score")
    return references
