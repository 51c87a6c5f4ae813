"""The options that choose the task, divide its data, and say what is scored."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator

from zo_fed.config.plugins import Registry
from zo_fed.config.section import Clash, Values, flag, option
from zo_fed.errors import InputError
from zo_fed.objectives.options import ObjectiveOptions
from zo_fed.tasks.templates import (
    columns_of,
    iso_date,
    parse_answers,
    parse_labels,
    parse_list,
    parse_weights,
)
from zo_fed.zo.options import RunOptions

if TYPE_CHECKING:
    from zo_fed.tasks.task import ModuleTask, TextTask

Kind = Literal["causal", "masked", "encoder-decoder", "classifier", "image"]

SMALL_IMAGES = ("mnist", "fashion", "cifar10")
_CHOOSING = ("sst2", "cb", "rte", "wic", "wsc", "boolq", "multirc", "copa", "qqp")
_LATER = ("sst5", "trec", "snli", "mnli", "banking77", "e2e", "dolly", "images")
_GENERATING = ("squad", "drop", "xsum", "e2e", "dolly")
_BUILT_IN = (*_CHOOSING, *_LATER, *_GENERATING, *SMALL_IMAGES, "custom", "demo")
# Such as owner/name, or owner/name:subset.
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")
DEFAULT_MODEL = "facebook/opt-125m"


class _Datasets(Registry["TextTask | ModuleTask | None"]):
    """None stands for a task of catalog.py, which the master cannot import: it needs torch."""

    def __missing__(self, name: str) -> TextTask | ModuleTask | None:
        return None if HUB_ID.fullmatch(name) else super().__missing__(name)


DATASETS = _Datasets("dataset", dict.fromkeys(_BUILT_IN), yielding=_LATER)


def is_custom(dataset: str) -> bool:
    """Whether the options, and no declaration, say what is read and asked."""
    return dataset == "custom" or bool(HUB_ID.fullmatch(dataset) and dataset not in DATASETS)


def generates(given: Values) -> bool:
    """Whether these options choose a task of generation. Of a plugin's task, they cannot tell."""
    labelled = given.get("answers") or given.get("labels")
    dataset = given.get("dataset", "")
    return (dataset in _GENERATING or is_custom(dataset)) and not labelled


def pretrained_for_images(given: Values) -> bool:
    named = given.get("large_model", DEFAULT_MODEL) != DEFAULT_MODEL
    return given.get("dataset") == "images" or (named and given.get("dataset") in SMALL_IMAGES)


def trains_small_network(given: Values) -> bool:
    return given.get("dataset") in SMALL_IMAGES and not pretrained_for_images(given)


def _parsed_by(parse: Callable[[str], object], keyword: str | None = None) -> AfterValidator:
    def validate(text: str) -> str:
        if text != keyword:
            parse(text)
        return text

    return AfterValidator(validate)


def _template(prompt: str) -> str:
    if not columns_of(prompt):
        raise ValueError('it names no column, as "{text} It was" does')
    return prompt


class TaskOptions(ObjectiveOptions):
    """The task"""

    dataset: str = option(
        "sst2",
        "The task to train on. Use custom for your own files, or give the id of a dataset on the "
        "Hub.",
        max_length=100,
    )
    prompt: Annotated[str, AfterValidator(_template)] | None = option(
        None,
        'A template that turns a row into a prompt, with column names in braces, such as "{text} '
        'It was". Built-in tasks have their own.',
        max_length=10_000,
    )
    answers: Annotated[str, _parsed_by(parse_answers, "auto")] | None = option(
        None,
        "Makes a custom task a classification. With auto, the labels are used as they are. A list "
        "such as neg=bad,pos=good gives each label a word that the model should say. Without this "
        "option, a custom task learns to generate text.",
        max_length=10_000,
    )
    labels: Annotated[str, _parsed_by(parse_labels)] | None = option(
        None,
        "The classes, separated by commas, if you would rather list them than have --answers=auto "
        "find them. With --dataset=images, the default is the names of the folders in train/.",
        max_length=30_000,
    )
    model_kind: Literal["auto", Kind] = option(
        "auto",
        "The kind of model to load. With auto, the model's config decides. With classifier, a "
        "model that has no head for the task's labels gets a new one.",
    )
    shots: int | None = option(
        None,
        "Train on only this many examples of each class, chosen by the seed. By default all "
        "examples are used.",
        ge=1,
    )
    demonstrations: int = option(
        0,
        "Show this many solved training examples before each prompt. The seed chooses them.",
        ge=0,
        le=1024,
    )
    answer_scoring: Literal["mean-logit", "likelihood"] | None = option(
        None,
        "How an answer of several tokens is scored. mean-logit averages their logits right after "
        "the prompt, so one forward pass scores all answers. likelihood scores the tokens one "
        "after another. The default is mean-logit with --answers, and otherwise likelihood.",
    )
    label_column: str | None = option(
        None,
        "The column that holds the label, or the text to generate. By default it is the one named "
        "label or completion.",
    )
    column_names: Annotated[str, _parsed_by(parse_list)] | None = option(
        None,
        "The names of the columns in order, such as label,text, for files that have no header row.",
        max_length=10_000,
    )
    max_length: int | None = option(
        None,
        "The most tokens in a prompt. A longer prompt loses the start of its text. The default is "
        "31 for sst2, and otherwise 2048 or the model's own limit.",
        ge=2,
    )
    max_new_tokens: int = option(
        50, "The most tokens to generate when a text is scored or predicted.", ge=1, le=4096
    )
    template_date: Annotated[str, BeforeValidator(iso_date)] | None = option(
        None,
        "The date that a chat template is told is today. By default it is the day on which the "
        "run starts.",
    )

    @property
    def lacks_labels(self) -> bool:
        """Whether the run has yet to ask its participants for them."""
        return self.answers == "auto" and not self.labels and is_custom(self.dataset)

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        # The published set-up cuts SST-2's prompts short.
        short = given.get("dataset", "sst2") in ("sst2", "demo") and not given.get("demonstrations")
        many = given.get("answers") or given.get("labels") or given.get("dataset") == "banking77"
        return {
            "max_length": 31 if short else None,
            "answer_scoring": "mean-logit" if many else None,
            "template_date": time.strftime("%Y-%m-%d"),
        }

    def check(self) -> None:
        if self.labels and self.answers not in (None, "auto"):
            raise InputError(
                "--labels and --answers do not go together: --answers names the labels"
            )
        if DATASETS[self.dataset]:
            return
        if self.dataset in (*SMALL_IMAGES, "images"):
            self.check_for_module()
        elif self.model_kind == "image":
            raise InputError(
                f"--model-kind=image, but {self.dataset} is text; see --dataset=images"
            )
        if self.labels and not (is_custom(self.dataset) or self.dataset == "images"):
            raise InputError(f"--labels: {self.dataset} has its own; it is for custom and images")
        if self.dataset == "images" and not self.labels:
            raise InputError("--dataset=images needs --labels, or a --data-dir with train/CLASS/")
        if self.answers and self.dataset in _GENERATING:
            raise InputError(f"--answers: {self.dataset} generates text, and has no labels")

    def check_for_module(self) -> None:
        if self.model_kind not in ("auto", "causal", "image"):
            raise InputError(f"--model-kind={self.model_kind}, but {self.dataset} has no text")
        names = [
            "prompt",
            "answers",
            "label_column",
            "split_column",
            "demonstrations",
            "prefix_tokens",
        ]
        for name in names if self.model_kind == "image" else [*names, "lora"]:
            if getattr(self, name, None):
                raise InputError(
                    f"{flag(name)} is for language models, and {self.dataset} has none"
                )
        if self.reward:
            raise InputError(f"a reward reads text, and {self.dataset} has none")


class EvaluationOptions(TaskOptions, RunOptions):
    """Evaluation"""

    eval_iterations: int = option(
        25,
        "Score the model each time this many rounds have passed. With 0, it is never scored.",
        ge=0,
    )
    eval_examples: int | None = option(
        None,
        "Score a fixed sample of this many examples (for MultiRC, questions) instead of all of "
        "them.",
        ge=1,
    )
    eval_seed: int = option(
        365,
        "The seed that chooses the sample of --eval-examples.",
        needs=["--eval-examples"],
        ge=0,
        lt=2**64,
    )
    test_batch_size: int = option(64, "The number of examples that are scored at once.", ge=1)
    eval_on: Literal["evaluator", "clients"] = option(
        "evaluator",
        "Who scores the model. With clients, each scores its own validation rows and sends only "
        "totals, so the run needs no evaluator.",
    )
    hold_out: bool = option(
        False,
        "Where the data have no validation split, validate on a tenth of the training rows. It is "
        "switched on for you when the master's --data-dir has no such split.",
    )
    best_by: str | None = option(
        None,
        "The metric that picks the best round, such as loss or macro_f1. By default it is the "
        "task's main metric.",
        pattern="^[a-z][a-z0-9_]{0,39}$",
    )
    patience: int | None = option(
        None,
        "Stop the run after this many evaluations in a row without a new best round.",
        ge=1,
    )

    @property
    def has_evaluator(self) -> bool:
        return bool(self.eval_iterations) and self.eval_on == "evaluator"

    @property
    def may_hold_out(self) -> bool:
        """Whether whoever scores may read the training rows."""
        return True


class DataOptions(EvaluationOptions):
    """Dividing the data among clients"""

    data_mode: Literal["common", "own"] | None = option(
        None,
        "With common, all clients read one dataset and each trains on its share. With own, each "
        "client trains on all the rows of its own files. The default is own for a custom task "
        "under `zo-fed master`, and otherwise common.",
    )
    iid: bool = option(
        True,
        "Whether common data are split evenly at random, which is the default except for dolly. "
        "--no-iid skews the clients' shares by label, or for dolly by category.",
    )
    dirichlet_alpha: float = option(
        1.0,
        "How skewed the clients' shares are; a smaller number means more skew. It implies "
        "--no-iid.",
        needs=["--no-iid"],
        gt=0,
    )
    split_column: str | None = option(
        None,
        "Split common data by this column, so that all rows with the same value go to one client.",
    )
    class_weights: Annotated[str, _parsed_by(parse_weights, "balanced")] | None = option(
        None,
        "Draw some classes into batches more often. With balanced, a client draws each of its "
        "classes equally often. With fraud=5, rows of that label count five times.",
        max_length=10_000,
    )

    clashes: ClassVar[Sequence[Clash]] = (
        ("--data-mode=own", "--no-iid", "clients that hold their own data split none"),
        ("--data-mode=own", "--split-column", "clients that hold their own data split none"),
        ("--no-iid", "--split-column", "each is a way to split the data"),
        ("--data-mode=own", "--demonstrations", "every participant must read the same ones"),
        ("--dp-epsilon", "--demonstrations", "they would be used unprotected"),
        ("--dp-epsilon", "--shots", "one example would decide which others are drawn"),
        ("--dp-epsilon", "--class-weights", "every example must have the same chance to be drawn"),
        ("--dp-epsilon", "--eval-on=clients", "the scores would reveal the clients' rows"),
        ("--dp-epsilon", "--hold-out", "the scores would reveal the clients' rows"),
        *(
            (name, "--eval-iterations=0", "the run would have no evaluation")
            for name in ("--eval-on=clients", "--hold-out", "--best-by", "--patience")
        ),
        ("--iterations=0", "--eval-iterations=0", "the run would neither train nor score"),
        ("--iterations=0", "--dp-epsilon", "nothing would be trained"),
    )

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        other_way = given.get("split_column") or given.get("data_mode") == "own"
        by_category = given.get("dataset") == "dolly" and not other_way
        return {
            "iid": "dirichlet_alpha" not in given and not by_category,
            "hold_out": given.get("eval_on") == "clients" and given.get("data_mode") == "own",
        }

    def check(self) -> None:
        if self.hold_out and not self.may_hold_out:
            raise InputError(
                "--hold-out with --data-mode=own needs --eval-on=clients, because an evaluator "
                "cannot read the clients' rows"
            )
        if self.lacks_labels and getattr(self, "dp_epsilon", None):
            raise InputError(
                "--answers=auto would reveal which labels a client has, which --dp-epsilon does "
                "not cover; list them with --labels"
            )

    @property
    def may_hold_out(self) -> bool:
        readable = self.data_mode != "own" or self.eval_on == "clients"
        return bool(self.eval_iterations) and readable and not getattr(self, "dp_epsilon", None)

    @staticmethod
    def default_mode(given: Values, separate: bool) -> str:
        splits = given.keys() & {"dirichlet_alpha", "split_column"} or not given.get("iid", True)
        return (
            "own"
            if separate and given.get("dataset") in ("custom", "images") and not splits
            else "common"
        )
