"""`zo-fed simulate`: the same master, and one participant that holds every place."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from zo_fed.config.options import Local, Spec
from zo_fed.federation.master import Master
from zo_fed.federation.participant import Participant
from zo_fed.federation.peer import Identity
from zo_fed.federation.race import race
from zo_fed.launch.hosting import open_master


def simulate(
    given: Spec, local: Local, command: Sequence[str] | None, *, quiet: bool = False
) -> Path:
    """Returns the run folder."""
    with open_master(given, local, command, "simulated", quiet=quiet) as master:
        if master.needs_clients or master.needs_evaluator:
            asyncio.run(race(master.run(), _play_every_role(master)))
    return master.folder.path


async def _play_every_role(master: Master) -> None:
    folder, roster = master.folder, master.roster
    places = range(roster.evaluator_place + 1)
    participant = Participant(
        Spec(), folder.local, master.needs_clients, master.needs_evaluator, places=places
    )
    peer = roster.connect(Identity(), places)
    roster.receive(peer, participant.hello())
    with closing(participant):
        async for message in peer.messages():
            if answer := participant.handle(message):
                roster.receive(peer, answer)
