"""What declares a task."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zo_fed.tasks import metrics
from zo_fed.tasks.sources import Hub

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Cloze:
    """How a masked model is asked, in place of a task's prompt, answers and rewording."""

    prompt: str
    answers: Sequence[str]
    reword: Callable[[dict[str, str]], dict[str, str]] = lambda texts: {}


@dataclass(frozen=True)
class TextTask:
    """A task in which a language model continues a prompt, with one of `answers` or with free text.

    Most tasks need only these fields. The class's source explains the others.

    Attributes:
        source: The folder of the data, or None to leave that to `--data-dir`.
        prompt: A template over columns, such as "{sentence} It was".
        answers: Each label's answer, which is also a template. If the data give labels as numbers,
            they count in this order.
        target: The column of the label, or of the text to generate.
    """

    source: Hub | Path | None
    prompt: str
    answers: Mapping[str, str] = field(default_factory=dict)
    target: str = "label"
    # The columns that may be cut, of which the longest is. Default: any in the prompt.
    context: Sequence[str] = ()
    metrics: metrics.Metrics = metrics.accuracy
    # The one of its scores by which rounds are compared.
    headline: str = "accuracy"
    # Rows that agree in these columns belong to one question.
    grouped_by: Sequence[str] = ()
    # Further names that a column may have.
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # From a record of the official file to flat rows, and from a row's texts to the prompt's.
    unnest: Callable[[dict[str, Any]], Iterable[dict[str, Any]]] = lambda record: [record]
    reword: Callable[[dict[str, str]], dict[str, str]] = lambda texts: {}
    # Whether a label may be written as its number.
    numbered: bool = True
    # Whether generated text ends with its line, and not with the model's end token.
    one_line: bool = True
    # Whether a reward reads each row's every column. Then no text to generate is needed.
    whole_rows: bool = False
    cloze: Cloze | None = None
    # The names in the prompt that stand for special tokens, and not for columns.
    marks: Sequence[str] = ()
    # The column by which --no-iid splits a task that has no labels.
    category: str | None = None
    # Whether a text to generate is cut to half of --max-length, where it would be refused.
    cuts_answers: bool = False
    # The columns of files that have no header.
    header: Sequence[str] = ()
    # Whether a `ClassLabel` of the `datasets` library is read as its name, and not as its number.
    class_names: bool = False

    def question_of(self, texts: Mapping[str, str]) -> tuple[str, ...]:
        """Equal for the rows of one question."""
        return tuple(texts[column] for column in self.grouped_by)


@dataclass(frozen=True)
class ModuleTask:
    """A task that trains any `torch.nn.Module`, with its own loss and data.

    Attributes:
        model: Builds the base model. PyTorch's generator has been seeded from the run's seed.
        loss: Takes the model's output for a batch and the targets, and returns each example's loss
            or their mean.
        data: Takes a split's name, such as "train", and `--data-dir`. It returns (input, target)
            pairs, such as a `Dataset`.
        splits: Takes `--data-dir`, and says which of "train", "validation" and "test" there are.
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Any, Any], Tensor]
    data: Callable[[str, Path | None], Any]
    splits: Callable[[Path | None], Collection[str]] = lambda folder: ("train", "validation")


@dataclass(frozen=True)
class ImageTask:
    """A pretrained model classifies images. An input is a function that opens one, with Pillow."""

    labels: Sequence[str]
    data: Callable[[str, Path | None], Any]
    splits: Callable[[Path | None], Collection[str]]
