"""What `zo-fed status` is told about a run."""

from zo_fed.master.master import Master
from zo_fed.master.peer import Peer, Stage
from zo_fed.protocol import RunStatus
from zo_fed.protocol.replies import SCORING
from zo_fed.store.ledger import Ledger

_LATEST_ROUNDS = 20


def live_status(master: Master) -> RunStatus:
    status = stored_status(master.folder.ledger)
    spec = master.folder.spec
    status.iterations, status.clients = master.budgets.last_round, spec.num_clients
    status.evaluated, status.waiting = spec.has_evaluator, master.progress.awaited
    for id, peer in sorted(master.roster.connected.items()):
        status.participants.add(client_id=id, state=_state(peer, status.round), round=peer.round)
    for id in sorted(id for id in master.roster.shut_out if id < spec.num_clients):
        status.participants.add(client_id=id, state="shut out", round=status.round)
    return status


def stored_status(ledger: Ledger) -> RunStatus:
    if not (rounds := ledger.rounds):
        return RunStatus()
    before = max(0, rounds - _LATEST_ROUNDS)
    first, last = ledger.round_line(before), ledger.round_line(rounds)
    seconds = (last["train_seconds"] - first.get("train_seconds", 0)) / (rounds - before)
    iterations = ledger.spec()["iterations"]
    return RunStatus(
        round=rounds, iterations=iterations, seconds_a_round=seconds, loss=last.get("loss", 0)
    )


def _state(peer: Peer, rounds: int) -> str:
    if peer.stage != Stage.PRESENT:
        return peer.stage.name.lower().replace("_", " ")
    if peer.request is None:
        return "idle"
    if peer.request.instruction.kind in SCORING:
        return "scoring"
    return "measuring" if peer.request.instruction.base_round == rounds else "late"
