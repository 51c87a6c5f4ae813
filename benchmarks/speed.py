"""python -m benchmarks.speed [--large-model NAME --data-dir DIR] [--device cuda] [--only WORD ...]

Prints the tables of docs/performance.md. Without a model or data, it builds random ones of the
same shapes. Run nothing else meanwhile.
"""

import argparse
import random
import tempfile
from functools import lru_cache
from itertools import count
from pathlib import Path

import transformers

from benchmarks import parts
from benchmarks.bounds import Stock, passes_a_step
from benchmarks.curves import read_split
from benchmarks.fixtures import check_readable, random_data, random_model, write_split
from benchmarks.runs import machine, print_header, print_row, train
from benchmarks.specs import spec_of
from zo_fed.tasks.shares import Shares

# Each case: its rounds, and what it changes in the reference run.
CPU_CASES = {
    "reference": (16, {}),
    "SmolLM2-135M": (6, {"large_model": "HuggingFaceTB/SmolLM2-135M"}),
    "batch 8": (16, {"train_batch_size": 8}),
    "batch 64": (3, {"train_batch_size": 64}),
    "1 direction": (12, {"num_pert": 1}),
    "20 directions": (3, {"num_pert": 20}),
    "central differences": (4, {"grad_estimate_method": "rge-central"}),
    "4 local steps": (2, {"local_update_steps": 4}),
    "300-token prompts, batch 4": (3, {"max_length": 300, "train_batch_size": 4}),
    "Rademacher": (6, {"perturbation": "rademacher"}),
    "low rank": (6, {"perturbation": "lowrank"}),
    "bfloat16": (16, {"model_dtype": "bfloat16"}),
}
GPU_CASES = {
    "reference": (200, {"model_dtype": "float16"}),
    "reference, fused kernels": (2000, {"model_dtype": "float16", "fused_kernels": True}),
    "opt-1.3b shapes, fused kernels": (
        30,
        {"model_dtype": "float16", "large_model": "opt-1.3b", "fused_kernels": True},
    ),
}

stock_model = lru_cache(maxsize=1)(Stock)


def time_case(name: str, options: dict, folders) -> list:
    spec = spec_of(**options)
    stock = stock_model(spec.large_model, spec.model_dtype, options["device"])
    shares = Shares(spec, options["data_dir"], stock.tokenizer)
    runs = [train(command, next(folders), **options) for command in ("run", "simulate")]
    batches = [
        shares.batch(line["round"], client, step)
        for line in runs[0].rounds
        for client in line["clients"]
        for step in range(spec.local_update_steps)
    ]
    tokens = sum(len(example.tokens) for batch in batches for example in batch.examples)
    floor = stock.floor(tokens / spec.iterations * passes_a_step(spec))
    textbook = stock.textbook(spec, batches[0])
    cells = [
        f"{s:.3g} s, {floor / s:.0%}, {textbook / s:.1f}x"
        for s in (run.seconds_a_round for run in runs)
    ]
    print_row(name, f"{textbook:.3g} s", f"{floor:.3g} s", *cells)
    return runs


def long_prompts(source: Path, folder: Path) -> Path:
    rng, pairs = random.Random(0), read_split(source, "train")
    rows = [(" ".join(text for text, _ in rng.sample(pairs, 60)), n % 2) for n in range(300)]
    write_split(folder, "train", rows)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large-model")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="Rows whose names hold any of these."
    )
    check_readable(arguments := parser.parse_args())
    transformers.logging.disable_progress_bar()
    print(machine(arguments.device))

    def wanted(table: dict) -> dict:
        return {name: row for name, row in table.items() if any(w in name for w in arguments.only)}

    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in count())
        reference = {
            "large_model": arguments.large_model or random_model("opt-125m", next(folders)),
            "data_dir": arguments.data_dir or random_data(next(folders)),
            "device": arguments.device,
            "lr": 5e-6,
            "eval_iterations": 0,
        }
        print_header("Case", "Textbook", "Floor", "`run`: round, of floor, speed-up", "`simulate`")
        runs = {}
        for name, (rounds, changes) in wanted(
            CPU_CASES if arguments.device == "cpu" else GPU_CASES
        ).items():
            options = reference | changes | {"iterations": rounds}
            if "max_length" in changes:
                options["data_dir"] = long_prompts(reference["data_dir"], next(folders))
            if changes.get("large_model") == "opt-1.3b":
                options["large_model"] = random_model(
                    "opt-1.3b", next(folders), arguments.large_model
                )
            runs[name] = time_case(name, options, folders)
        stock_model.cache_clear()

        if arguments.device == "cpu":
            print_header("Work", "Measured")
            if "reference" in runs:
                run, simulation = runs["reference"]
                print_row(
                    "Memory: client, master", f"{run.child_memory:.0f} MB, {run.own_memory:.0f} MB"
                )
                print_row("Memory: simulation of 3 clients", f"{simulation.own_memory:.0f} MB")
                starts = [f"{each.seconds_to_first_round:.1f} s" for each in (run, simulation)]
                print_row("Start to the end of round 1: `run`, `simulate`", ", ".join(starts))
            for name, part in wanted(parts.PARTS).items():
                print_row(name, part(reference, next(folders)))


if __name__ == "__main__":
    main()
