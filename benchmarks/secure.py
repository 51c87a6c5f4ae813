"""python -m benchmarks.secure --data-dir SST2_DIR [--model NAME]

What secure aggregation adds to a round of `zo-fed run`, with three clients that all take part.
Plain and secure runs alternate, so that a change in the machine's speed affects both alike.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.runs import Run, print_header, print_row, train

METHODS = {"rge": {"lr": 5e-6}, "fast": {}}
ROUNDS, REPEATS = 6, 2


def measure(secure: bool, **options) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        return train("run", Path(scratch), secure_aggregation=secure or None, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    arguments = parser.parse_args()
    options = {"large_model": arguments.model, "data_dir": arguments.data_dir}
    options |= {"iterations": ROUNDS, "num_sample_clients": 3, "eval_iterations": 0}
    print_header("Method", "A plain round", "A secure round", "Ratio", "Largest difference in loss")
    for method, own in METHODS.items():
        rounds: dict[bool, list[dict]] = {False: [], True: []}
        for secure in (False, True) * REPEATS:
            rounds[secure] += measure(secure, method=method, **options, **own).rounds[1:]
        plain, masked = (median(line["seconds"] for line in rounds[key]) for key in rounds)
        gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(*rounds.values(), strict=True))
        print_row(
            method, f"{plain:.2f} s", f"{masked:.2f} s", f"{masked / plain:.2f}", f"{gap:.0e}"
        )


if __name__ == "__main__":
    main()
