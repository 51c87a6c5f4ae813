"""The tasks, each a declaration, and their labelled texts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from zo_fed.errors import InputError, first_line
from zo_fed.tasks.files import Row, find_split, pick, read_rows


@dataclass(frozen=True)
class Task:
    """Classification by prompt: the model continues the prompt with the label's answer."""

    source: str | Path  # a Hub data set, or a folder in the package
    prompt: str
    answers: tuple[str, ...]
    label_names: tuple[str, ...]


SST2 = Task("stanfordnlp/sst2", "{} It was", (" bad", " good"), ("negative", "positive"))
TASKS = {"sst2": SST2, "demo": replace(SST2, source=Path(__file__).parents[1] / "demo")}

_COLUMNS = {"text": ("sentence", "text"), "label": ("label",)}


def load_split(task: Task, split: str, folder: Path | None) -> list[tuple[str, int]]:
    """The (prompt, label) pairs of "train" or "validation", from `folder` if there is one."""
    source = folder or task.source
    if isinstance(source, Path):
        source = find_split(source, split)
        rows = read_rows(source, _COLUMNS)
    else:
        rows = _hub_rows(source, split)

    labels: dict[float | str, int] = {
        spelling: label
        for label, (name, answer) in enumerate(zip(task.label_names, task.answers, strict=True))
        for spelling in (label, name, answer.strip())
    }
    pairs = []
    for row in rows:
        text, written = row.values
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"{row.where}: the sentence is empty or is not text")
        if (label := labels.get(_number_or_word(written))) is None:
            known = ", ".join([*map(str, range(len(task.answers))), *task.label_names])
            raise InputError(f'{row.where}: label "{written}" is not one of {known}')
        pairs.append((task.prompt.format(text.strip()), label))
    if not pairs:
        raise InputError(f"{source} has no examples")
    return pairs


def _number_or_word(value: object) -> float | str:
    try:
        return float(str(value))
    except ValueError:
        return str(value).strip().lower()


def _hub_rows(name: str, split: str) -> Iterator[Row]:
    import datasets

    try:
        records = datasets.load_dataset(name, split=split).to_list()
    except Exception as error:  # the Hub, HTTP and Arrow each raise types of their own
        raise InputError(
            f"cannot load {name} from the Hub ({first_line(error)}); "
            "to use local files, pass --data-dir"
        ) from None
    return pick(((f"{name} {split} row {n}", row) for n, row in enumerate(records, 1)), _COLUMNS)
