"""The tasks on which `fast` is compared with backpropagation, and the text for side effects."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Task:
    """Its files are `train` and `validation` (or `dev`), in a folder of its name."""

    prompt: str
    column: str
    # As --answers takes them. "" makes each label its own answer, and None means generation.
    answers: str | None
    # Examples that backpropagation trains on.
    examples: int


TREC = "DESC=description,ENTY=entity,ABBR=expression,HUM=human,LOC=location,NUM=number"
SUITE = {
    "sst2": Task("{sentence} It was", "label", "0=bad,1=good", 6400),
    "sst5": Task("{text} It was", "label", "0=terrible,1=bad,2=okay,3=good,4=great", 6400),
    "trec": Task("Question: {text}\nType:", "label", TREC, 6400),
    "snli": Task(
        "{premise} Does it follow that: {hypothesis}",
        "label",
        "entailment=Yes,neutral=Maybe,contradiction=No",
        4800,
    ),
    "banking77": Task("{text}\nTopic:", "category", "", 9600),
    "e2e": Task("{mr} =>", "ref", None, 1600),
    "dolly": Task("{instruction}\nKind of request:", "category", "", 1600),
}
# No default was tuned on this one.
UNTOUCHED = "dolly"


def rows_of(data: Path, name: str, split: str) -> list[dict[str, str]]:
    stems = ("validation", "dev") if split == "validation" else (split,)
    path = next(path for path in sorted((data / name).iterdir()) if path.stem in stems)
    if path.suffix == ".jsonl":
        records = map(json.loads, path.read_text().splitlines())
        return [{column: text.strip() for column, text in row.items()} for row in records]
    tabs = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, **tabs))
    return [{column: text.strip() for column, text in row.items()} for row in rows]


def answers_of(data: Path, name: str) -> dict[str, str]:
    """Each label's answer. A task of generation has none."""
    task = SUITE[name]
    if task.answers is None:
        return {}
    if task.answers:
        return dict(pair.split("=") for pair in task.answers.split(","))
    labels = (row[task.column] for row in rows_of(data, name, "train"))
    return {label: label.replace("_", " ") for label in labels}


@torch.no_grad()
def unrelated_loss(model, tokenizer, data: Path) -> float:
    """The loss on the first 96 tokens of 32 Wikipedia passages, from Dolly's validation rows."""
    lines = (data / "dolly" / "validation.jsonl").read_text().splitlines()
    passages = [tokenizer(json.loads(line)["context"][:2000]).input_ids for line in lines]
    tokens = torch.tensor([passage[:96] for passage in passages if len(passage) >= 96][:32])
    return torch.stack([model(few, labels=few).loss for few in tokens.split(4)]).mean().item()
