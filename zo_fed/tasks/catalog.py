"""The tasks, each a declaration. docs/tasks.md says where each prompt comes from."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from zo_fed.tasks import metrics
from zo_fed.tasks.banking77 import INTENTS
from zo_fed.tasks.images import SmallImages
from zo_fed.tasks.sources import Hub
from zo_fed.tasks.task import Cloze, TextTask

Record = dict[str, Any]


def _wsc_rows(record: Record) -> list[Record]:
    return [record | record.get("target", {})]


def _multirc_rows(record: Record) -> Iterator[Record]:
    if not isinstance(passage := record.get("passage"), dict):
        yield record
        return
    for asked in passage["questions"]:
        for answer in asked["answers"]:
            texts = {"paragraph": passage["text"], "question": asked["question"]}
            yield texts | {"answer": answer["text"], "label": answer.get("label")}


def _squad_rows(record: Record) -> Iterator[Record]:
    if "data" not in record:
        yield record
    for article in record.get("data", []):
        for paragraph in article["paragraphs"]:
            for asked in paragraph["qas"]:
                yield {"title": article["title"], "context": paragraph["context"], **asked}


def _copa_texts(texts: dict[str, str]) -> dict[str, str]:
    def continuing(sentence: str) -> str:
        first, space, rest = sentence.partition(" ")
        return sentence if first == "I" else first.lower() + space + rest

    return {
        "premise": texts["premise"].removesuffix("."),
        "question": {"cause": "because", "effect": "so"}[texts["question"].lower()],
        **{name: continuing(texts[name]) for name in ("choice1", "choice2")},
    }


def _labelled_rows(record: Record) -> list[Record]:
    """SNLI keeps the pairs on which its annotators did not agree."""
    return [] if record.get("gold_label", record.get("label")) in (-1, "-") else [record]


def _around_mask(texts: dict[str, str]) -> dict[str, str]:
    premise, hypothesis = texts["premise"], texts["hypothesis"]
    unstopped = premise[:-1].rstrip() if premise.endswith((".", "!", "?")) else premise
    return {"premise": unstopped, "hypothesis": hypothesis[:1].lower() + hypothesis[1:]}


def _dolly_texts(texts: dict[str, str]) -> dict[str, str]:
    context = texts["context"].strip()
    return {"context": context and f"### Input:\n{context}\n\n"}


def _super_glue(subset: str) -> Hub:
    return Hub("aps/super_glue", subset)


_NO_YES = {"false": "No", "true": "Yes"}
SST2 = TextTask(
    Hub("stanfordnlp/sst2"),
    "{sentence} It was",
    {"negative": "bad", "positive": "good"},
    aliases={"sentence": ["text"]},
    cloze=Cloze("{sentence} It was {mask}.", ["terrible", "great"]),
)
_INFERENCE = "{premise}? {mask}, {hypothesis}"
_SNLI = TextTask(
    Hub("stanfordnlp/snli", test="test"),
    "{premise} Does it follow that: {hypothesis}",
    {"entailment": "Yes", "neutral": "Maybe", "contradiction": "No"},
    aliases={"premise": ["sentence1"], "hypothesis": ["sentence2"], "label": ["gold_label"]},
    unnest=_labelled_rows,
    cloze=Cloze(_INFERENCE, ["Yes", "Maybe", "No"], _around_mask),
)
_RATINGS = ["terrible", "bad", "okay", "good", "great"]
_QUESTION_TYPES = {
    **{"DESC": "description", "ENTY": "entity", "ABBR": "expression"},
    **{"HUM": "human", "LOC": "location", "NUM": "number"},
}
TASKS: dict[str, TextTask] = {
    "sst2": SST2,
    "demo": replace(SST2, source=Path(__file__).parents[1] / "demo"),
    "sst5": TextTask(
        Hub("SetFit/sst5", test="test"),
        "{text} It was",
        dict(
            zip(
                ["very negative", "negative", "neutral", "positive", "very positive"],
                _RATINGS,
                strict=True,
            )
        ),
        aliases={"text": ["sentence"]},
        cloze=Cloze("{text} It was {mask}.", _RATINGS),
    ),
    # Copies of TREC and of Banking77 number their labels in different orders.
    "trec": TextTask(
        Hub("SetFit/TREC-QC", validation=None, test="test"),
        "Question: {text}\nType:",
        _QUESTION_TYPES,
        target="label_coarse_original",
        aliases={"label_coarse_original": ["label"], "text": ["question", "sentence"]},
        numbered=False,
        cloze=Cloze("{mask}: {text}", [word.capitalize() for word in _QUESTION_TYPES.values()]),
    ),
    "banking77": TextTask(
        Hub("mteb/banking77", validation=None, test="test"),
        "{text}\nTopic:",
        {intent: intent.replace("_", " ") for intent in INTENTS},
        target="category",
        metrics=metrics.macro_f1,
        aliases={"category": ["label_text", "label"]},
        numbered=False,
    ),
    "snli": _SNLI,
    "mnli": replace(_SNLI, source=Hub("nyu-mll/glue", "mnli", validation="validation_matched")),
    "cb": TextTask(
        _super_glue("cb"),
        'Suppose {premise} Can we infer that "{hypothesis}"? Yes, No, or Maybe?\n',
        {"entailment": "Yes", "contradiction": "No", "neutral": "Maybe"},
        context=["premise"],
        metrics=metrics.macro_f1,
    ),
    "rte": TextTask(
        _super_glue("rte"),
        '{premise}\nDoes this mean that "{hypothesis}" is true? Yes or No?\n',
        {"entailment": "Yes", "not_entailment": "No"},
        context=["premise"],
        aliases={"premise": ["sentence1"], "hypothesis": ["sentence2"]},
        cloze=Cloze(_INFERENCE, ["Yes", "No"], _around_mask),
    ),
    "wic": TextTask(
        _super_glue("wic"),
        'Does the word "{word}" have the same meaning in these two sentences? Yes, No?\n'
        "{sentence1}\n{sentence2}\n",
        _NO_YES,
        context=["sentence1", "sentence2"],
    ),
    "wsc": TextTask(
        _super_glue("wsc"),
        '{text}\nIn the previous sentence, does the pronoun "{span2_text}" refer to {span1_text}? '
        "Yes or No?\n",
        _NO_YES,
        context=["text"],
        unnest=_wsc_rows,
        reword=lambda texts: {"span2_text": texts["span2_text"].lower()},
    ),
    "boolq": TextTask(
        _super_glue("boolq"),
        "{passage}\nQuestion: {question}\nIs that correct? Yes or No?\n",
        _NO_YES,
        context=["passage"],
        aliases={"label": ["answer"]},
    ),
    "multirc": TextTask(
        _super_glue("multirc"),
        '{paragraph}\nQuestion: {question}\nI found this answer "{answer}". Is that correct? '
        "Yes or No?\n",
        _NO_YES,
        context=["paragraph"],
        metrics=metrics.multirc,
        grouped_by=["paragraph", "question"],
        unnest=_multirc_rows,
    ),
    "copa": TextTask(
        _super_glue("copa"),
        "{premise} {question}",
        {"choice1": "{choice1}", "choice2": "{choice2}"},
        context=["premise"],
        reword=_copa_texts,
    ),
    "qqp": TextTask(
        Hub("nyu-mll/glue", "qqp"),
        "Question 1: {question1}\n Question 2: {question2}\n Are they semantically equivalent? "
        "Yes or No?\n",
        {"not_duplicate": "No", "duplicate": "Yes"},
        metrics=metrics.binary_f1,
        headline="f1",
        aliases={"label": ["is_duplicate"]},
    ),
    "squad": TextTask(
        Hub("rajpurkar/squad"),
        "Title: {title}\nContext: {context}\nQuestion: {question}\nAnswer:",
        target="answers",
        context=["context"],
        metrics=metrics.squad,
        headline="f1",
        aliases={"answers": ["answer"]},
        unnest=_squad_rows,
    ),
    "drop": TextTask(
        Hub("ucinlp/drop"),
        "Passage: {passage}\nQuestion: {question}\nAnswer:",
        target="answers_spans",
        context=["passage"],
        metrics=metrics.squad,
        headline="f1",
        aliases={"answers_spans": ["answers", "answer"]},
    ),
    "xsum": TextTask(
        Hub("EdinburghNLP/xsum"),
        "Document: {document}\nSummarize this in one sentence:",
        target="summary",
        metrics=metrics.rouge,
        headline="rouge_l",
    ),
    "e2e": TextTask(
        # Its main branch has only a script, which `datasets` no longer runs.
        Hub("tuetschek/e2e_nlg", test="test", revision="refs/convert/parquet"),
        "{mr} =>",
        target="ref",
        metrics=metrics.rouge,
        headline="rouge_l",
        aliases={"mr": ["meaning_representation"], "ref": ["human_reference"]},
    ),
    "dolly": TextTask(
        Hub("databricks/databricks-dolly-15k", validation=None),
        "### Instruction:\n{instruction}\n\n{context}### Response:\n",
        target="response",
        metrics=metrics.rouge,
        headline="rouge_l",
        reword=_dolly_texts,
        one_line=False,
        category="category",
        cuts_answers=True,
    ),
    # Without --prompt and --answers: prompts with completions, or chats.
    "custom": TextTask(
        None,
        "{prompt}",
        target="completion",
        metrics=metrics.as_written,
        headline="f1",
        aliases={"text": ["sentence"], "sentence": ["text"], "completion": ["response"]},
        numbered=False,
        one_line=False,
    ),
}
IMAGE_SETS = {
    "mnist": SmallImages(Hub("ylecun/mnist", validation="test"), (1, 28, 28), 0.13, 0.31),
    "fashion": SmallImages(
        Hub("zalando-datasets/fashion_mnist", validation="test"), (1, 28, 28), 0.29, 0.35
    ),
    "cifar10": SmallImages(Hub("uoft-cs/cifar10", validation="test"), (3, 32, 32), 0.47, 0.25),
}
