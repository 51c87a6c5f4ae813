"""The options that choose the task, divide its data, and say what is scored."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator

from zo_fed.config.plugins import Registry
from zo_fed.config.section import Clash, Values, flag, option
from zo_fed.errors import InputError
from zo_fed.objectives.options import ObjectiveOptions
from zo_fed.tasks.templates import columns_of, iso_date, parse_answers
from zo_fed.zo.options import RunOptions

if TYPE_CHECKING:
    from zo_fed.tasks.task import ModuleTask, TextTask

IMAGE_TASKS = ("mnist", "fashion", "cifar10")
_CHOOSING = ("sst2", "cb", "rte", "wic", "wsc", "boolq", "multirc", "copa", "qqp")
_GENERATING = ("squad", "drop", "xsum")
# None stands for a task of catalog.py, which the master does not import, as it needs torch.
DATASETS: Registry[TextTask | ModuleTask | None] = Registry(
    "dataset", dict.fromkeys((*_CHOOSING, *_GENERATING, *IMAGE_TASKS, "custom", "demo"))
)


def generates(given: Values) -> bool:
    """Whether these options choose a task of generation. Of a plugin's task, they cannot tell."""
    return given.get("dataset") in (*_GENERATING, "custom") and not given.get("answers")


def _template(prompt: str) -> str:
    if not columns_of(prompt):
        raise ValueError('it names no column, as "{text} It was" does')
    return prompt


def _answers(text: str) -> str:
    parse_answers(text)
    return text


class TaskOptions(ObjectiveOptions):
    """The task"""

    dataset: str = option("sst2", "The task.", max_length=100)
    prompt: Annotated[str, AfterValidator(_template)] | None = option(
        None,
        "A template over the data's columns, such as \"{text} It was\". Default: the task's own.",
        max_length=10_000,
    )
    answers: Annotated[str, AfterValidator(_answers)] | None = option(
        None,
        "Each label's answer, such as neg=bad,pos=good. Without any, a custom task generates text.",
        max_length=10_000,
    )
    answer_scoring: Literal["mean-logit", "likelihood"] | None = option(
        None,
        "How an answer of several tokens is scored: by the mean of their logits after the prompt, "
        "which costs one pass for all answers, or by their likelihood in turn. Default: mean-logit "
        "with --answers, and otherwise likelihood.",
    )
    label_column: str | None = option(
        None, "The column of the label, or of the text to generate. Default: label, or completion."
    )
    max_length: int | None = option(
        None,
        "A longer prompt loses the start of its context. Default: 31 for sst2, otherwise 2048, "
        "or what the model allows.",
        ge=2,
    )
    max_new_tokens: int = option(50, "The most tokens that greedy decoding adds.", ge=1, le=4096)
    template_date: Annotated[str, BeforeValidator(iso_date)] | None = option(
        None, "The day that a chat template sees as today. Default: the day that the run starts."
    )

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        # The published set-up cuts SST-2's prompts short.
        short = given.get("dataset", "sst2") in ("sst2", "demo")
        return {
            "max_length": 31 if short else None,
            "answer_scoring": "mean-logit" if given.get("answers") else None,
            "template_date": time.strftime("%Y-%m-%d"),
        }

    def check(self) -> None:
        if self.dataset in IMAGE_TASKS:
            self.check_for_module()
        if self.answers and self.dataset in _GENERATING:
            raise InputError(f"--answers: {self.dataset} generates text, and has no labels")

    def check_for_module(self) -> None:
        for name in ("prompt", "answers", "label_column", "split_column", "lora"):
            if getattr(self, name, None):
                raise InputError(
                    f"{flag(name)} is for language models, and {self.dataset} has none"
                )
        if self.reward:
            raise InputError(f"a reward reads text, and {self.dataset} has none")


class DataOptions(TaskOptions, RunOptions):
    """Who has which examples"""

    data_mode: Literal["common", "own"] | None = option(
        None,
        "Whether clients split one data set, or each trains on all of its own. "
        "Default: own for a custom task under `zo-fed master`, otherwise common.",
    )
    iid: bool = option(True, "Split common data evenly at random; --no-iid skews it by label.")
    dirichlet_alpha: float = option(
        1.0, "The smaller, the more skewed. Implies --no-iid.", needs=["--no-iid"], gt=0
    )
    split_column: str | None = option(
        None, "Split common data so that rows which agree in this column go to one client."
    )

    clashes: ClassVar[Sequence[Clash]] = (
        ("--data-mode=own", "--no-iid", "clients that hold their own data split none"),
        ("--data-mode=own", "--split-column", "clients that hold their own data split none"),
        ("--no-iid", "--split-column", "each is a way to split the data"),
    )

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        return {"iid": "dirichlet_alpha" not in given}

    @staticmethod
    def default_mode(given: Values, separate: bool) -> str:
        splits = given.keys() & {"dirichlet_alpha", "split_column"} or not given.get("iid", True)
        return "own" if separate and given.get("dataset") == "custom" and not splits else "common"


class EvaluationOptions(TaskOptions):
    """Evaluation"""

    eval_iterations: int = option(25, "Rounds between evaluations; 0 for none.", ge=0)
    eval_examples: int | None = option(
        None, "Score a fixed sample of this many examples (MultiRC: questions). Default: all.", ge=1
    )
    eval_seed: int = option(
        365, "Fixes the sample of --eval-examples.", needs=["--eval-examples"], ge=0, lt=2**64
    )
    test_batch_size: int = option(64, "Examples scored at once.", ge=1)
