"""python -m benchmarks.memory [--shape opt-1.3b] [--only WORD ...] [--device cuda]

The peak memory of a client from loading to the end of its rounds, beside stock inference in the
same precision on the same batch. Each case has a process of its own, and a model of random weights.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.bounds import Stock, seconds
from benchmarks.fixtures import SHAPES, random_data, random_model
from benchmarks.runs import peak_megabytes, print_header, print_row
from benchmarks.specs import spec_of
from zo_fed.config.local import Local
from zo_fed.engine.hardware import choose_hardware
from zo_fed.launch.memory import tune_allocators
from zo_fed.methods import Plan
from zo_fed.participant.client import Client, Workspace
from zo_fed.participant.replica import Replica
from zo_fed.tasks.shares import Shares
from zo_fed.zo.terms import Terms, flattened
from zo_fed.zo.update import Trajectory

# `share` is the process's --max-memory, as a share of the float32 weights.
CASES = {
    "LoRA": {"lora": True},
    "`fast`": {"method": "fast"},
    "RGE, float32 weights": {},
    "RGE, rounded weights": {"share": 0.99},
    "LoRA, int8": {"lora": True, "model_dtype": "int8"},
    "LoRA, nf4": {"lora": True, "model_dtype": "nf4"},
}
# Terms in the ledger before the timed round, since a rebuild of rounded weights reads them all.
HISTORY = 10_000


def peak_gigabytes(device: str) -> float:
    return peak_megabytes() / 1e3 if device == "cpu" else torch.cuda.max_memory_reserved() / 1e9


def inference(device: str, data: Path, options: dict) -> float:
    spec = spec_of(**options)
    batch = Shares(spec, data, AutoTokenizer.from_pretrained(spec.large_model)).batch(1, 0, 0)
    with torch.no_grad():
        Stock(spec.large_model, spec.model_dtype, device).forward(batch)
    return peak_gigabytes(device)


def client(device: str, data: Path, options: dict) -> tuple[float, float, float]:
    """The peak, the trained tensors' gigabytes in float32, and the seconds of a round."""
    tune_allocators()  # as the command line does
    local = Local(device=device, max_memory=options.pop("max_memory"))
    spec = spec_of(**options)
    replica = Replica(spec, choose_hardware(spec.model_dtype, local))
    workspace = Workspace.of(spec, replica, Shares(spec, data, replica.learner.tokenizer))
    method, weights = workspace.method, replica.weights
    space = replica.space(method.family())
    if weights.rounded:
        past = method.directions(0, 0).keys(0)[:1].repeat(HISTORY)
        past["key"] = np.arange(HISTORY)
        weights.rounded.record(Trajectory(0, 0).step(past, np.ones(HISTORY), 1e-9).change, space)

    def play(plan: Plan) -> None:
        rows = method.measure(Client(workspace, 0, plan), plan)
        directions = method.grids(1) if spec.method == "fast" else [method.directions(1, 0)]
        step = flattened(list(map(Terms, directions, rows)), spec.seed)
        weights.advance(Trajectory(0, 0).step(*step, 1e-9), space)

    taken = seconds(lambda: play(Plan(1, 1e-9)), device)
    trained = sum(
        4 * tensor.numel() for tensor in replica.trained(method.family().tensors).values()
    )
    return peak_gigabytes(device), trained / 1e9, taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="opt-1.3b", choices=SHAPES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--only", nargs="+", default=[""], help="Rows whose names hold any.")
    parser.add_argument("--no-inference", action="store_true", help="Where it would not fit.")
    arguments = parser.parse_args()
    device, spawn = arguments.device, multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        # Stock inference would hold a second copy of weights that it had to convert.
        dtype = "bfloat16" if device == "cpu" else "float16"
        model = random_model(arguments.shape, Path(scratch, "model"), dtype=dtype)
        data = random_data(Path(scratch, "data"))
        in_float32 = 2 * sum(file.stat().st_size for file in Path(model).iterdir()) / 1e9
        common = {"large_model": model, "train_batch_size": arguments.batch, "model_dtype": dtype}
        stock = np.nan
        if not arguments.no_inference:
            stock = fresh.submit(inference, device, data, common).result()
            print(f"Stock inference in {common['model_dtype']}: {stock:.2f} GB")
        print_header("Case", "Peak", "Of inference", "Trained tensors in float32", "A round")
        for name, changes in CASES.items():
            if any(word in name for word in arguments.only):
                options = common | changes
                options["max_memory"] = options.pop("share", 0) * in_float32 or None
                peak, trained, taken = fresh.submit(client, device, data, options).result()
                cells = f"{peak:.2f} GB", f"{peak / stock:.2f}x", f"{trained:.2f} GB"
                print_row(name, *cells, f"{taken:.3g} s")


if __name__ == "__main__":
    main()
