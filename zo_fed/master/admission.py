"""Admit a participant: give it an id, and check that it has the run's options, model and data."""

import json
import logging
import re
import time
from collections import defaultdict, deque

from zo_fed.config.spec import Given, Spec
from zo_fed.master.data_stats import ClientDataStats
from zo_fed.master.peer import Identity, Peer, Stage
from zo_fed.master.roster import Roster
from zo_fed.models.options import FINGERPRINT
from zo_fed.protocol import Down, Goodbye, Hello, Ready, Welcome
from zo_fed.protocol.replies import Refusal
from zo_fed.store.folder import RunFolder
from zo_fed.store.pins import TEST_DATA, TRAINING_DATA, VALIDATION_DATA, difference

log = logging.getLogger(__name__)

# An id is given out this often within this many seconds at most. Each join may read the ledger.
MOST_JOINS, JOIN_SECONDS = 20, 5.0
_MOST_PINS, _MOST_KEY_BYTES = 400, 2000


class Admission:
    def __init__(
        self, folder: RunFolder, roster: Roster, data_stats: ClientDataStats, *, grows: bool
    ) -> None:
        self._folder, self._roster, self._data_stats = folder, roster, data_stats
        self._joins: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=MOST_JOINS))
        self.admitted: set[int] = set()
        # Set by a launcher whose processes may each serve several ids.
        self.allows_several = False
        # Whether a client with the next id joins the run, where that can grow.
        self._grows = grows

    def welcome(self, peer: Peer, hello: Hello) -> None:
        spec = self._folder.spec
        try:
            given = Given({**json.loads(hello.options)}, frozenset(hello.idle_options))
        except (ValueError, TypeError, RecursionError):
            raise Refusal("its options are not a JSON object") from None
        if conflict := spec.conflict_with_participant(given):
            raise Refusal(conflict)
        if not peer.ids:
            spec = self._with_room_for(peer.identity, hello)
            several = hello.HasField("served")
            ids = (
                self._served(peer, hello) if several else [self._id_for(spec, peer.identity, hello)]
            )
            now = time.monotonic()
            if len(joins := self._joins[ids[0]]) == MOST_JOINS and now - joins[0] < JOIN_SECONDS:
                raise Refusal(f"it joined {MOST_JOINS} times in {JOIN_SECONDS:g} s", Goodbye.LATER)
            joins.append(now)
            self._roster.assign(peer, ids)
        peer.stage = Stage.LOADING
        text, run = json.dumps(spec.values()), self._folder.ledger.run
        peer.send(Down(welcome=Welcome(spec=text, client_id=peer.ids[0], run=run)))

    def admit(self, peer: Peer, ready: Ready) -> None:
        folder, ledger, pins = self._folder, self._folder.ledger, dict(ready.pins)
        scores = peer.ids[-1] == self._roster.evaluator_id
        measures = peer.ids[0] != self._roster.evaluator_id
        if folder.spec.secure_aggregation:
            peer.keys = {signed.client_id: signed for signed in ready.keys}
            if list(peer.keys) != [id for id in peer.ids if id != self._roster.evaluator_id]:
                raise Refusal("it has not sent a key for secure aggregation")
            if any(signed.ByteSize() > _MOST_KEY_BYTES for signed in ready.keys):
                raise Refusal("its certificate is too large to pass on")
        if folder.spec.lacks_labels:  # so it has loaded nothing, and will be asked to join again
            peer.stage = Stage.PRESENT
            return
        if not re.fullmatch(FINGERPRINT, pins.get("weights", "")):
            raise Refusal("its fingerprint is malformed")
        if len(pins.keys() | folder.pins.keys()) > _MOST_PINS:
            raise Refusal("it has too many pins")
        for name, is_its_own in (
            (TRAINING_DATA, measures),
            (VALIDATION_DATA, scores or folder.spec.eval_on == "clients"),
            (TEST_DATA, scores),
        ):
            if not is_its_own:
                pins.pop(name, None)
        if measures and not (ledger.rounds or self._roster.present):
            folder.pins.pop(TRAINING_DATA, None)  # of a client that left before it had counted
        if ready.round and ready.checksum != ledger.checksum(ready.round):
            raise Refusal(f"its round {ready.round} is not this ledger's", Goodbye.REBUILD)
        if differs := difference(folder.pins, pins):
            raise Refusal(differs)
        self._data_stats.add(peer.ids, ready)
        folder.begin(pins)
        if not self.admitted:
            log.info(
                "The model runs on the %s engine", "general" if ready.general_engine else "packed"
            )
        self.admitted.update(peer.ids)
        peer.round, peer.rebuilt = ready.round, ready.rebuilt
        # The evaluator gets only the entries that its next score needs.
        peer.follow(0 if scores else ledger.rounds)
        peer.stage = Stage.CATCHING_UP if peer.round < peer.goal else Stage.PRESENT

    def _with_room_for(self, identity: Identity, hello: Hello) -> Spec:
        """The run's spec, with one more client if this is the next."""
        folder, roster = self._folder, self._roster
        wanted = hello.pinned_id if hello.HasField("pinned_id") else identity.client
        is_next = wanted == folder.spec.num_clients and identity.client in (None, wanted)
        is_client = hello.role == Hello.CLIENT and not identity.evaluator
        if is_next and is_client and self._grows and folder.spec.may_grow:
            if evaluator := roster.connected.get(roster.evaluator_id):  # whose id comes last
                roster.refuse(evaluator, Refusal("the run has a new client", Goodbye.LATER))
            roster.evaluator_id += 1
            folder.change(**folder.spec.grown(roster.evaluator_id))
            log.info("Client %d is new, so --num-clients is now %d", wanted, roster.evaluator_id)
        return folder.spec

    def _served(self, peer: Peer, hello: Hello) -> list[int]:
        served, spec = hello.served, self._folder.spec
        if not self.allows_several or peer.identity != Identity():
            raise Refusal("it may serve one id only")
        last = spec.num_clients if spec.has_evaluator else spec.num_clients - 1
        if not (served.step and served.first < served.stop <= last + 1):
            raise Refusal("it asks for ids that the run does not have")
        ids = list(range(served.first, served.stop, served.step))
        if not self._roster.connected.keys().isdisjoint(ids):
            raise Refusal("another participant has one of its ids", Goodbye.OCCUPIED)
        return ids

    def _id_for(self, spec: Spec, identity: Identity, hello: Hello) -> int:
        clients, wish, taken = spec.num_clients, hello.WhichOneof("wish"), self._roster.connected
        pinned = hello.pinned_id if wish == "pinned_id" else identity.client
        if hello.role == Hello.EVALUATOR:
            if identity.client is not None:
                raise Refusal(f"its credentials are client {identity.client}'s")
            if not spec.has_evaluator:
                cause = "--eval-on=clients" if spec.eval_iterations else "--eval-iterations=0"
                raise Refusal(f"the run has {cause}, so it needs no evaluator")
            wanted, reason = [clients], "the run already has an evaluator"
        elif identity.evaluator:
            raise Refusal("its credentials are the evaluator's")
        elif pinned is not None:
            if identity.client not in (None, pinned):
                raise Refusal(
                    f"--client-id={pinned}, but its credentials are for {identity.client}"
                )
            if pinned >= clients:
                rule = f"a new one must be client {clients}"
                if not (self._grows and spec.may_grow):
                    rule = "only a run with --data-mode=own and without --dp-epsilon takes more"
                raise Refusal(
                    f"it is client {pinned}, but the run's are 0 to {clients - 1}; {rule}"
                )
            wanted, reason = [pinned], f"the run already has a client {pinned}"
        else:
            former = [hello.former_id] if wish and hello.former_id < clients else []
            wanted = [*former, *range(min(clients, len(taken) + 1))]
            reason = f"the run already has all of its --num-clients={clients}"
        for id in wanted:
            if id not in taken:
                return id
        raise Refusal(reason, Goodbye.OCCUPIED)
