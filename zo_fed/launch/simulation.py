"""`zo-fed simulate`: the same master, and one participant that holds every place."""

from zo_fed.config.options import Local, Spec
from zo_fed.federation.master import Master
from zo_fed.federation.participant import Participant
from zo_fed.federation.race import race
from zo_fed.launch.hosting import open_master


async def simulate(given: Spec, local: Local) -> None:
    with open_master(given, local, lockstep=True) as master:
        if master.needs_clients or master.needs_evaluator:
            await race(_play_every_role(master), master.run())


async def _play_every_role(master: Master) -> None:
    folder, roster = master.folder, master.roster
    participant = Participant(
        Spec(), folder.local, measures=master.needs_clients, scores=master.needs_evaluator
    )
    peer = roster.connect(places=range(roster.evaluator_place + 1))
    roster.receive(peer, participant.hello())
    async for message in peer.messages():
        if answer := participant.handle(message):
            roster.receive(peer, answer)
