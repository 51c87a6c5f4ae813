"""A few model-written rows for each task: as its official file has them, and as the Hub does."""

import gzip
import json
import random
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

_WORDS = "the film was a slow and warm story of two dull friends in an old town".split()  # noqa: SIM905


def records(task, count=9):
    """Pairs of the official file's record and the Hub's rows for it."""
    rng = random.Random(task)

    def text(longest=12):
        return " ".join(rng.choices(_WORDS, k=rng.randint(2, longest))).capitalize()

    for n in range(count):
        label = rng.randrange(2)
        if task in ("cb", "rte"):
            names = (
                ["entailment", "contradiction", "neutral"]
                if task == "cb"
                else ["entailment", "not_entailment"]
            )
            row = {"premise": text() + ".", "hypothesis": text(4), "idx": n}
            yield row | {"label": names[n % len(names)]}, [row | {"label": n % len(names)}]
        elif task in ("wic", "boolq"):
            row = {
                "word": "old",
                "sentence1": text(),
                "sentence2": text(),
                "question": text(4),
                "passage": text(),
            }
            yield row | {"label": bool(label)}, [row | {"label": label}]
        elif task == "wsc":
            row, spans = {"text": text()}, {"span1_text": "friends", "span2_text": "They"}
            yield row | {"target": spans, "label": bool(label)}, [row | spans | {"label": label}]
        elif task == "multirc":
            asked = [
                {
                    "question": text(4) + f" {n}{q}?",
                    "idx": 2 * n + q,
                    "answers": [{"text": text(3), "label": rng.randrange(2)} for _ in range(2)],
                }
                for q in range(2)
            ]
            passage = text()
            rows = [
                {
                    "paragraph": passage,
                    "question": q["question"],
                    "answer": a["text"],
                    "label": a["label"],
                }
                for q in asked
                for a in q["answers"]
            ]
            yield {"passage": {"text": passage, "questions": asked}}, rows
        elif task == "copa":
            row = {"premise": text() + ".", "choice1": text(5), "choice2": text(5)}
            if n % 2:
                row["choice2"] = "I " + row["choice2"]
            row |= {"question": rng.choice(["cause", "effect"]), "label": label}
            yield row, [row]
        elif task == "qqp":
            row = {"question1": f'"{text()}" or not?', "question2": text()}
            yield row | {"is_duplicate": label}, [row | {"label": label}]
        elif task == "squad":
            context, question, answers = text(), text(4), [text(3), text(3)]
            asked = {"question": question, "answers": [{"text": answer} for answer in answers]}
            row = {
                "title": "Town",
                "context": context,
                "question": question,
                "answers": {"text": answers},
            }
            yield {"title": "Town", "paragraphs": [{"context": context, "qas": [asked]}]}, [row]
        else:
            row = {"passage": text(), "question": text(4), "answers_spans": {"spans": [text(3)]}}
            row = {"document": text(), "summary": text(6)} if task == "xsum" else row
            yield row, [row]


def write_official(task, folder):
    """Returns the validation file, which equals the training file."""
    folder.mkdir(parents=True, exist_ok=True)
    own = [record for record, _ in records(task)]
    suffix, text = ".jsonl", "".join(json.dumps(record) + "\n" for record in own)
    if task == "squad":
        suffix, text = ".json", json.dumps({"data": own}, indent=1)
    if task == "qqp":
        table = [own[0], *(record.values() for record in own)]
        suffix, text = ".tsv", "".join("\t".join(map(str, row)) + "\n" for row in table)
    for stem in ("train", "val"):
        (path := folder / f"{stem}{suffix}").write_text(text)
    return path


def write_hub(hub, rows):
    """`datasets` takes a folder of the data set's name before it asks the Hub."""
    (folder := Path(hub.name)).mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    splits = filter(None, ("train", hub.validation, hub.test))
    files = [{"split": split, "path": "rows.parquet"} for split in splits]
    card = {"configs": [{"config_name": hub.subset or "default", "data_files": files}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")


def stripes(count, shape=(28, 28)):
    """Noise, with a bright row that gives the label."""
    rng = np.random.default_rng(count)
    labels, pixels = rng.integers(10, size=count), rng.integers(60, size=(count, *shape))
    pixels[range(count), 2 * labels + 4] = 255
    return pixels.astype(np.uint8), labels.astype(np.uint8)


def write_idx(stem, count):
    Path("data").mkdir(exist_ok=True)
    pixels, labels = stripes(count)
    header = struct.pack(">4I", 2051, count, 28, 28)
    Path(f"data/{stem}-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + pixels.tobytes()))
    Path(f"data/{stem}-labels-idx1-ubyte").write_bytes(
        struct.pack(">2I", 2049, count) + labels.tobytes()
    )
