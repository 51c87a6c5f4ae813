"""python -m benchmarks.tasks --large-model MODEL --data-root DIR [--only WORD ...]

Each task on its official files, which lie in DIR/sst2, DIR/cb and so on: the examples' count, the
base model's scores against stock Transformers, a short run, and its round against the floor. Then
LoRA, MNIST, and loading a million rows. Run nothing else meanwhile.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path

import peft
import pyarrow.csv
import pyarrow.parquet
import transformers

from benchmarks import plain_scores
from benchmarks.bounds import Stock, best_rate, passes_a_step
from benchmarks.runs import machine, peak_megabytes, print_header, print_row, train
from benchmarks.specs import spec_of
from zo_fed.checkpoints.export import export_checkpoint
from zo_fed.checkpoints.replay import replay
from zo_fed.config.local import Local
from zo_fed.config.spec import Given
from zo_fed.participant.evaluator import score
from zo_fed.tasks.catalog import SST2
from zo_fed.tasks.data import Data
from zo_fed.tasks.rows import Rows
from zo_fed.tasks.shares import Shares
from zo_fed.tasks.splits import validation_batches

# Each task's batch size in its short run: from 600 to 2,000 tokens.
BATCHES = {"sst2": 32, "cb": 8, "rte": 8, "wic": 16, "wsc": 16, "boolq": 8, "multirc": 4}
BATCHES |= {"copa": 32, "qqp": 16, "squad": 4}
ROUNDS, CPU = 10, Local(device="cpu")


def files_of(task: str, root: Path, folder: Path) -> tuple[Path, Path]:
    """Link a task's files under the names that --data-dir takes. A lone file serves as both."""
    found = sorted((root / task).iterdir())
    folder.mkdir()
    for stem, starts in (("train", ("train",)), ("val", ("val", "dev"))):
        source = next((path for path in found if path.name.startswith(starts)), found[0])
        (link := folder / f"{stem}{source.suffix}").symlink_to(source.resolve())
    return folder, link


def one_task(task: str, stock: Stock, model: str, root: Path, folders) -> None:
    data, validation = files_of(task, root, next(folders))
    options = {"dataset": task, "large_model": model, "train_batch_size": BATCHES[task]}
    options |= {"iterations": ROUNDS, "eval_iterations": 0, "eval_examples": 200}
    run = train("run", folder := next(folders), data_dir=data, device="cpu", **options)
    spec = spec_of(**options)
    shares = Shares(spec, data, stock.tokenizer)
    batches = [shares.batch(line["round"], c, 0) for line in run.rounds for c in line["clients"]]

    # The first round also calibrates.
    floor = stock.floor_of(batches[2:]) * passes_a_step(spec)
    took = sum(line["seconds"] for line in run.rounds[1:])
    base, tuned = (replay(folder, round, {}, CPU) for round in (0, None))
    before, after = (score(replica, batches).loss for replica in (base, tuned))

    split = Data(spec, data, base.learner.tokenizer).validation
    ours = score(base, list(validation_batches(spec, split)))
    cases = plain_scores.read_cases(task, validation)
    sample = [cases[index] for index in split.sample(200, spec.eval_seed, "validation")]
    theirs = plain_scores.scores(
        task, sample, stock.model, stock.tokenizer, longest=spec.max_length
    )
    found = {"loss": ours.loss, **ours.metrics}
    sizes = len(Data(spec, data, stock.tokenizer).training), len(split)
    assert sizes[1] == len(cases)
    print_row(
        task,
        f"{sizes[0]:,}, {sizes[1]:,}",
        ", ".join(f"{name} {found[name]:.3f}" for name in theirs),
        f"{max(abs(found[name] - value) for name, value in theirs.items()):.0e}",
        f"{before:.3f} to {after:.3f}",
        f"{BATCHES[task]}: {took / (ROUNDS - 1):.2f} s, {floor / took:.0%}",
    )


def lora(stock: Stock, model: str, root: Path, folders) -> str:
    options = {"large_model": model, "data_dir": root / "sst2", "iterations": 150}
    run = train("simulate", folder := next(folders), lora=True, eval_iterations=150, **options)
    export_checkpoint(folder, out := next(folders), None, Given(), CPU)
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    tuned = peft.PeftModel.from_pretrained(base, out)
    cases = plain_scores.read_cases("sst2", root / "sst2/dev.tsv")
    theirs = plain_scores.scores("sst2", cases, tuned, stock.tokenizer, longest=31)
    scores = [*run.scores, theirs]
    first, last, loaded = (f"{each['accuracy']:.1%}, loss {each['loss']:.5f}" for each in scores)
    return f"From {first} to {last} in 150 rounds. In PEFT: {loaded}"


def mnist(stock: Stock, model: str, root: Path, folders) -> str:
    run = train("run", next(folders), dataset="mnist", data_dir=root / "mnist", eval_iterations=250)
    products = 28**2 * 25 * 16 + 14**2 * 25 * 16 * 32 + 7**2 * 32 * 10
    floor = run.rounds[-1]["forward_passes"] * products / best_rate(768)
    took = run.rounds[-1]["train_seconds"]
    accuracy = run.scores[-1]["accuracy"]
    return f"{accuracy:.1%} after 2,000 rounds in {took:.0f} s, {floor / took:.0%} of the floor"


def _load(folder: Path) -> str:
    before, start = peak_megabytes(), time.perf_counter()
    assert len(Rows(SST2, "train", folder, None)) == 10**6
    return f"{time.perf_counter() - start:.1f} s, {peak_megabytes() - before:.0f} MB"


def million_rows(stock: Stock, model: str, root: Path, folders) -> str:
    rows = [
        (row.texts["sentence"], row.target) for row in Rows(SST2, "validation", root / "sst2", None)
    ]
    records = [dict(zip(("text", "label"), rows[n % len(rows)], strict=True)) for n in range(10**6)]
    table, cells = pyarrow.Table.from_pylist(records), []
    writers = {
        "csv": lambda path: pyarrow.csv.write_csv(table, path),
        "jsonl": lambda path: path.write_text("\n".join(map(json.dumps, records))),
        "json": lambda path: path.write_text(json.dumps(records)),
        "parquet": lambda path: pyarrow.parquet.write_table(table, path),
    }
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as fresh:
        for suffix, write in writers.items():
            (folder := next(folders)).mkdir()
            write(folder / f"train.{suffix}")
            cells.append(f"{suffix} {fresh.submit(_load, folder).result()}")
    return "; ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large-model", required=True)
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    model, root = arguments.large_model, arguments.data_root
    stock = Stock(model, "float32", "cpu")
    others = {"lora": lora, "mnist": mnist, "million": million_rows}
    print(machine("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in count())
        print_header(
            *("Task", "Examples", "Base model", "From stock's", "Training loss"),
            "Batch: round, of floor",
        )
        for name in arguments.only or [*BATCHES, *others]:
            if name in BATCHES:
                one_task(name, stock, model, root, folders)
            else:
                print_row(name, others[name](stock, model, root, folders))


if __name__ == "__main__":
    main()
