"""A run's task: its declaration, as the options and the kind of model change it."""

from dataclasses import replace

from zo_fed.errors import InputError
from zo_fed.tasks import metrics
from zo_fed.tasks.catalog import IMAGE_SETS, TASKS
from zo_fed.tasks.examples import label_reader
from zo_fed.tasks.image_folders import folder_task
from zo_fed.tasks.options import DATASETS, HUB_ID, Kind, TaskOptions
from zo_fed.tasks.sources import Hub
from zo_fed.tasks.task import ImageTask, ModuleTask, TextTask
from zo_fed.tasks.templates import columns_of, literal, parse_answers, parse_labels, parse_list

# A last token that is the same for every row gives the model one place to put its answer.
_AUTO_PROMPT = "{text}\nLabel:"
# Stand in until a run has found its labels, for whatever needs only the task's columns.
_ANY_LABELS = "0,1"


def task_of(options: TaskOptions, kind: Kind = "causal") -> TextTask | ModuleTask | ImageTask:
    task = DATASETS[options.dataset] or TASKS.get(options.dataset) or _other_task(options)
    if not isinstance(task, TextTask):
        options.check_for_module()
        return task
    if kind == "masked" and task.cloze:
        task = replace(task, answers=dict(zip(task.answers, task.cloze.answers, strict=True)))
    if options.answers == "auto":
        labels = list(task.answers) or parse_labels(options.labels or _ANY_LABELS)
        prompt = task.prompt if task.answers else _AUTO_PROMPT
        task = _with_answers(task, _as_words(labels), options.dataset)
        task = replace(task, prompt=prompt, class_names=not task.numbered)
    elif options.answers:
        task = _with_answers(task, parse_answers(options.answers), options.dataset)
    elif options.labels:
        task = _with_answers(task, _as_words(parse_labels(options.labels)), options.dataset)
    if not task.answers and task.metrics is metrics.accuracy:  # which only compares labels
        task = replace(task, metrics=metrics.as_written, headline="f1")
    task = replace(
        task,
        target=options.label_column or task.target,
        whole_rows=bool(options.reward),
        header=parse_list(options.column_names or ""),
    )
    return _asked(task, options.prompt and options.prompt.replace("\\n", "\n"), kind)


def check_kind(task: TextTask, options: TaskOptions, kind: Kind) -> None:
    if kind in ("masked", "classifier") and (
        not task.answers or any(map(columns_of, task.answers.values()))
    ):
        raise InputError(
            f"a {kind} model only chooses among fixed labels, and {options.dataset} has none; "
            "give --answers=auto, or use a causal or an encoder-decoder model"
        )
    if kind == "classifier" and options.demonstrations:
        raise InputError("--demonstrations show answers in words, which a classifier does not use")


def _asked(task: TextTask, prompt: str | None, kind: Kind) -> TextTask:
    """With the user's prompt, or else with the task's own for this kind of model."""
    if kind == "masked":
        if task.cloze and not prompt:
            task = replace(task, prompt=task.cloze.prompt, reword=task.cloze.reword)
        prompt = prompt or task.prompt
        if columns_of(prompt).count("mask") > 1:
            raise InputError("--prompt has more than one {mask}")
        prompt = prompt if "mask" in columns_of(prompt) else prompt + " {mask}"
        if not {*columns_of(prompt)} - {"mask", "sep"}:
            raise InputError('--prompt names no column, as "{text} It was {mask}." does')
        return replace(task, prompt=prompt, marks=("mask", "sep"))
    if kind == "classifier":
        columns = [f"{{{column}}}" for column in dict.fromkeys(columns_of(task.prompt))]
        plain = "{sep}".join(filter(None, [columns[0], " ".join(columns[1:])]))
        return replace(task, prompt=prompt or plain, marks=("sep",))
    return replace(task, prompt=prompt or task.prompt)


def _as_words(labels: list[str]) -> dict[str, str]:
    return {label: label.replace("_", " ") for label in labels}


def _other_task(options: TaskOptions) -> TextTask | ModuleTask | ImageTask:
    if HUB_ID.fullmatch(options.dataset):
        name, _, subset = options.dataset.partition(":")
        return replace(TASKS["custom"], source=Hub(name, subset or None, unknown=True))
    if options.dataset == "images":
        return folder_task(parse_labels(options.labels or ""))
    images = IMAGE_SETS[options.dataset]
    return images.for_pretrained() if options.model_kind == "image" else images.from_scratch()


def _with_answers(task: TextTask, words: dict[str, str], name: str) -> TextTask:
    answers = {label: literal(word) for label, word in words.items()}
    if not task.answers:
        task = replace(task, metrics=metrics.macro_f1, headline="accuracy")
        return replace(task, prompt="{text}", answers=answers, target="label")
    number = label_reader(task)
    by_number = {number("--answers", label): answer for label, answer in answers.items()}
    if not len(by_number) == len(answers) == len(task.answers):
        raise InputError(f"--answers: {name} needs one for each of {', '.join(task.answers)}")
    return replace(task, answers={label: by_number[n] for n, label in enumerate(task.answers)})
