"""The work around a round, for `python -m benchmarks.speed`. Each part returns its table cell."""

import asyncio
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.bounds import Stock, seconds
from benchmarks.load import answer
from benchmarks.runs import command_line, train
from benchmarks.specs import given_of, rge_entry, spec_of
from zo_fed.config.local import Local
from zo_fed.engine.hardware import choose_hardware
from zo_fed.launch.memory import tune_allocators
from zo_fed.master.master import Master
from zo_fed.master.peer import Identity
from zo_fed.methods import Plan
from zo_fed.participant.client import Client, Workspace
from zo_fed.participant.evaluator import score
from zo_fed.participant.replica import Replica
from zo_fed.protocol import Hello, Up
from zo_fed.report.progress import Progress
from zo_fed.store.folder import open_run
from zo_fed.tasks.data import Data
from zo_fed.tasks.shares import Shares
from zo_fed.tasks.splits import validation_batches


def load(model: str, **options) -> Replica:
    spec = spec_of(large_model=model, **options)
    tune_allocators()  # as the command line does
    return Replica(spec, choose_hardware(spec.model_dtype, Local(device="cpu")))


def scoring(reference: dict, folder: Path) -> str:
    replica, stock = (
        load(reference["large_model"]),
        Stock(reference["large_model"], "float32", "cpu"),
    )
    split = Data(replica.spec, reference["data_dir"], replica.learner.tokenizer).validation
    batches = list(validation_batches(replica.spec, split))
    ours = seconds(lambda: score(replica, batches))
    theirs = seconds(lambda: [stock.forward(batch) for batch in batches])
    return f"{ours:.1f} s; stock {theirs:.1f} s, {theirs / ours:.1f}x"


def catching_up(family: str, reference: dict, folder: Path) -> str:
    replica = load(reference["large_model"], perturbation=family, lr=5e-6)
    slopes = np.random.default_rng(0).normal(size=(2000, 5))
    entries = [rge_entry(replica.spec, round, own) for round, own in enumerate(slopes, 1)]
    return f"{seconds(lambda: replica.apply(entries)):.1f} s"


def restarting(options: dict, reference: dict, folder: Path) -> str:
    """From the start of a killed run's command to the end of its next round.

    A snapshot is due whenever replaying would take ten seconds, so more rounds would not add to it.
    """
    options = reference | options | {"train_batch_size": 1, "num_clients": 1, "iterations": 2000}
    command, metrics = command_line("simulate", folder, **options), folder / "metrics.jsonl"

    def rounds() -> int:
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def run_until(last: int) -> None:
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while rounds() < last and process.poll() is None:
                time.sleep(0.1)
            process.kill()

    run_until(60)
    return f"{seconds(lambda: run_until(rounds() + 1)):.1f} s"


def thousand_clients(reference: dict, folder: Path) -> str:
    run = train("simulate", folder, **reference, num_clients=1000, iterations=3)
    return f"{run.own_memory:.0f} MB"


def masters_cost(reference: dict, folder: Path) -> str:
    """Three clients that answer at once, in this process: their own time is counted too."""
    rounds, writing = 1000, []

    async def client(master: Master) -> None:
        peer = master.roster.connect(Identity())
        master.inbox.receive(peer, Up(hello=Hello(options="{}")))
        async for message in peer.messages():
            if reply := answer(message):
                master.inbox.receive(peer, reply)

    async def main() -> float:
        given = given_of(iterations=rounds, eval_iterations=0, lr=1)
        with open_run(given, Local(output_dir=folder)) as run:
            append = run.ledger.append
            run.ledger.append = lambda *row: writing.append(seconds(lambda: append(*row)))
            master = Master(run, Progress(0, rounds), lockstep=False, verifies=False)
            start = time.perf_counter()
            await asyncio.gather(master.run(), *(client(master) for _ in range(3)))
            return time.perf_counter() - start

    own = asyncio.run(main()) - sum(writing)
    return f"{own / rounds * 1e3:.2f} ms, and {sum(writing) / rounds * 1e3:.1f} ms to write"


def probes_in(dtype: str, options: dict, reference: dict, folder: Path) -> str:
    """A round's time and a batch's slopes, against float32's."""
    options = {"lr": 1e-6, "num_pert": 10} | options
    times, slopes = [], []
    for own in ("float32", dtype):
        replica = load(reference["large_model"], model_dtype=own, **options)
        spec = replica.spec
        shares = Shares(spec, reference["data_dir"], replica.learner.tokenizer)
        workspace = Workspace.of(spec, replica, shares)

        def play(round: int, workspace: Workspace = workspace) -> np.ndarray:
            directions = workspace.method.directions(round, 0)
            clients = (Client(workspace, id, Plan(round, 1e-6)) for id in range(2))
            measured = np.hstack([client.probe(directions)[1] for client in clients])
            workspace.replica.apply([rge_entry(workspace.spec, round, measured.mean(axis=1))])
            return measured

        slopes.append(play(1).ravel())
        times.append(seconds(lambda play=play: [play(round) for round in (2, 3)]))
    error = np.linalg.norm(slopes[1] - slopes[0]) / np.linalg.norm(slopes[0])
    alike = np.corrcoef(slopes)[0, 1]
    return f"{times[0] / times[1]:.2f}x; slopes within {error:.1%}, correlation {alike:.3f}"


PARTS = {
    "Memory: simulation of 1,000 clients": thousand_clients,
    "Scoring the validation sentences": scoring,
    "Catching up 2,000 rounds: Gaussian": partial(catching_up, "gaussian"),
    "Catching up 2,000 rounds: Rademacher": partial(catching_up, "rademacher"),
    "Catching up 2,000 rounds: rank 1": partial(catching_up, "lowrank"),
    "Restarting a run with Adam": partial(restarting, {"optimizer": "adam"}),
    "The master's cost a round": masters_cost,
    "int8 against float32: LoRA": partial(probes_in, "int8", {"lora": True}),
    "int8 against float32: rank 1": partial(probes_in, "int8", {"perturbation": "lowrank"}),
    "bfloat16 against float32: rank 1, mu 1e-4": partial(
        probes_in, "bfloat16", {"perturbation": "lowrank", "mu": 1e-4}
    ),
}
