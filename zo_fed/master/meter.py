"""What a run has spent, and each round's line of metrics.jsonl."""

import time
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from zo_fed.master.collector import Answer
from zo_fed.master.peer import Traffic
from zo_fed.store.ledger import Ledger, Line
from zo_fed.zo.sketches import Sketch


class Meter:
    def __init__(self, ledger: Ledger, traffic: Traffic, *, asynchronous: bool) -> None:
        last = ledger.round_line(ledger.rounds)
        self._passes, self._cut = last.get("forward_passes", 0), last.get("cut", 0)
        self._seconds_before, self._origin = last.get("train_seconds", 0), 0.0
        self._traffic, self._asynchronous = traffic, asynchronous

    def start_round(self) -> None:
        self._start = time.perf_counter()
        self._origin = self._origin or self._start - self._seconds_before

    def count(self, answers: Sequence[Answer]) -> None:
        for answer in answers:
            self._passes += answer.measurement.forward_passes
            self._cut += answer.measurement.cut
            self._traffic.up += answer.measurement.weight_bytes
            self._traffic.down += answer.measurement.weight_bytes

    def line(self, number: int, answers: Sequence[Answer]) -> Line:
        now = time.perf_counter()
        line = {
            "event": "round",
            "round": number,
            # A round that secure aggregation had to give up has no answers.
            **({"loss": fmean(a.measurement.loss for a in answers)} if answers else {}),
            "seconds": round(now - self._start, 6),
            "clients": [answer.measurement.client_id for answer in answers],
            "client_seconds": [float(f"{answer.seconds:.3g}") for answer in answers],
            "train_seconds": round(now - self._origin, 6),
            "forward_passes": round(self._passes),
            "bytes_up": self._traffic.up,
            "bytes_down": self._traffic.down,
        }
        if self._asynchronous:
            line["staleness"] = [number - 1 - answer.asked.base_round for answer in answers]
        if self._cut:
            line["cut"] = self._cut
        if sketch := agreed_sketch(answers, number - 1):
            line["base_sketch"] = sketch
        return line


def agreed_sketch(answers: Sequence[Answer], round: int) -> Sketch:
    """Of the replicas that answered at that round, which have been compared. Empty without any."""
    sketches = [each.sketch for each in answers if each.asked.base_round == round and each.sketch]
    if not sketches or not np.isfinite(sketches).all():
        return []
    return [float(f"{value:.8g}") for value in np.median(sketches, axis=0)]
