"""python -m benchmarks.soak [--rounds 2000 --kills 100] [--only TEXT]

A tiny model trains while its master, clients and evaluator are killed at random instants and
started again. No stored round may be lost or changed, and every replica must equal the ledger.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from benchmarks.roles import Roles
from benchmarks.runs import print_header, print_row, read_lines
from benchmarks.tiny import save_tiny
from zo_fed.checkpoints.replay import replay
from zo_fed.config.local import Local
from zo_fed.store.ledger import Ledger

OWN = ["--device=cpu", "--threads=1"]
RUN = ["--dataset=demo", "--large-model=tiny", "--lr=1e-4", "--train-batch-size=8"]


class Case(NamedTuple):
    clients: int = 3
    flags: tuple[str, ...] = ()
    # The options of a plain, unbroken run whose losses it should have, if any.
    like: tuple[str, ...] | None = None


CASES = {
    "Defaults": Case(),
    "`--min-clients=3`": Case(flags=("--min-clients=3",), like=()),
    "Secure aggregation, 3 clients": Case(
        3, ("--secure-aggregation",), ("--num-sample-clients=3",)
    ),
    "Secure aggregation, 3 of 4 needed": Case(4, ("--secure-aggregation", "--min-clients=3")),
}


def stored(folder: Path) -> list[bytes]:
    with Ledger(folder) as ledger:
        return [entry.SerializeToString() for entry in ledger.entries(ledger.rounds)]


def rounds_so_far(folder: Path) -> int:
    metrics = folder / "metrics.jsonl"
    return metrics.read_text().count('"event": "round"') if metrics.exists() else 0


def distance(folder: Path, round: int, weights: dict) -> float:
    """From the ledger's weights of that round, as a share of the update up to it."""
    base, replayed = (
        replay(folder, each, {}, Local(device="cpu")).weights.exact for each in (0, round)
    )

    def norm(one: dict) -> float:
        return sum((one[name] - replayed[name]).square().sum().item() for name in base) ** 0.5

    return norm(weights) / norm(base)


def check_whole(folder: Path, rounds: int, participants) -> str:
    lines, scores = read_lines(folder)
    assert [line["round"] for line in lines] == list(range(1, rounds + 1))
    assert [line["round"] for line in scores] == sorted({*range(0, rounds, 25), rounds})
    worst = max(distance(folder, *role.replica()) for role in participants)
    assert worst < 1e-3
    return f"each of {rounds:,} rounds once; replicas within {worst:.1e} of the update"


def soak(rounds: int, kills: int, case: Case) -> list[str]:
    scratch, rng = Path(tempfile.mkdtemp(dir=".")), random.Random(0)
    folder, unbroken = scratch / "run", scratch / "unbroken"
    run = [*RUN, f"--iterations={rounds}", f"--num-clients={case.clients}"]
    commands = {
        "master": ["master", *run, f"--output-dir={folder}", *case.flags],
        "evaluator": ["eval", *OWN],
        **{
            f"client {client_id}": ["client", *OWN, f"--client-id={client_id}"]
            for client_id in range(case.clients)
        },
    }
    killed, seen, began = Counter(), [], time.perf_counter()
    with Roles(scratch) as roles:
        live = {name: roles.start(*command) for name, command in commands.items()}
        for due in sorted(rng.choices(range(1, int(0.9 * rounds)), k=kills)):
            while rounds_so_far(folder) < due:
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.02))
            name = rng.choice(list(live))
            seen.append(stored(folder))
            live[name].signal(signal.SIGKILL)
            live[name].finish(-signal.SIGKILL)
            live[name] = roles.start(*commands[name])
            killed[name.split()[0]] += 1
        for role in live.values():
            role.finish()
        took = time.perf_counter() - began
        if case.like is not None:
            plain = roles.start("simulate", *run, *case.like, *OWN, f"--output-dir={unbroken}")
            plain.finish(seconds=600)
    final = stored(folder)
    assert all(entries == final[: len(entries)] for entries in seen)
    result = check_whole(folder, rounds, [live[name] for name in live if name != "master"])
    if case.like is not None:
        pairs = zip(read_lines(folder)[0], read_lines(unbroken)[0], strict=True)
        gap = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs)
        result += f"; losses within {gap:.1e} of an unbroken run's"
    counts = ", ".join(f"{name} {count}" for name, count in sorted(killed.items()))
    return [counts, f"{took:.0f} s", result]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--only", default="", help="Run the cases whose names have this text.")
    arguments = parser.parse_args()
    print_header("Run", "Kills", "Took", "Result")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        save_tiny("tiny")
        os.environ["XDG_STATE_HOME"] = scratch  # for the clients' records of their cohorts
        for name, case in CASES.items():
            if arguments.only in name:
                print_row(name, *soak(arguments.rounds, arguments.kills, case))


if __name__ == "__main__":
    main()
