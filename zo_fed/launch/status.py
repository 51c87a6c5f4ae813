"""`zo-fed status`: ask a live master, or read the folder of one that is not running."""

from pathlib import Path
from typing import Any

from zo_fed.config.options import Local
from zo_fed.federation.checks import printable
from zo_fed.federation.folder import live_address
from zo_fed.federation.ledger import Ledger
from zo_fed.federation.status import stored_status
from zo_fed.protocol import RunStatus
from zo_fed.rpc.channel import ask_status


def run_status(folder: Path | None, local: Local) -> dict[str, Any]:
    if folder is None:
        return _plain(ask_status(local), live=True)
    if address := live_address(folder):
        return _plain(ask_status(Local(**address | local.given())), live=True)
    with Ledger(folder) as ledger:
        return _plain(stored_status(ledger), live=address is not None)


def _plain(status: RunStatus, *, live: bool) -> dict[str, Any]:
    seats = {seat.place: seat for seat in status.seats}
    participants = [
        {
            "place": place if place < status.clients else "evaluator",
            "state": printable(seats[place].state) if place in seats else "absent",
            "lag": status.round - seats[place].round if place in seats else None,
        }
        for place in range(status.clients + status.evaluated)
    ]
    figures = {
        name: getattr(status, name) for name in ("round", "iterations", "seconds_a_round", "loss")
    }
    return {
        "live": live,
        **figures,
        "waiting": printable(status.waiting),
        "participants": participants,
    }
