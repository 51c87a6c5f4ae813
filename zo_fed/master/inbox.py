"""Take in the participants' messages. A participant speaks only in turn, which limits its rate."""

import logging
from dataclasses import dataclass

from zo_fed.master.admission import Admission
from zo_fed.master.drift import DriftCheck
from zo_fed.master.peer import Peer, Stage
from zo_fed.master.roster import Roster
from zo_fed.methods.method import Method
from zo_fed.protocol import Up
from zo_fed.protocol.replies import Refusal, check_reply, check_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inbox:
    method: Method
    roster: Roster
    admission: Admission
    drift: DriftCheck

    def receive(self, peer: Peer, message: Up) -> bool:
        """Returns whether the transport should read on."""
        roster, stage = self.roster, peer.stage
        if peer not in roster.peers or roster.farewell:
            return False
        roster.traffic.up += message.ByteSize()
        try:
            check_size(self.method, peer.unanswered, message, len(peer.ids))
            match message.WhichOneof("kind"):
                case "hello" if stage == Stage.CONNECTED:
                    peer.stops_every = self.drift.stops_every
                    self.admission.welcome(peer, message.hello)
                case "ready" if stage == Stage.LOADING:
                    self.admission.admit(peer, message.ready)
                case "reply" if peer.unanswered:
                    check_reply(
                        self.method, peer.unanswered, message.reply, withheld=bool(peer.keys)
                    )
                    peer.confirm(message.reply)
                case kind:
                    raise Refusal(f"it sent a {kind or 'message'} out of turn")
        except Refusal as refusal:
            roster.refuse(peer, refusal)
            return False
        if stage != peer.stage == Stage.PRESENT:
            roster.present.update(set(peer.ids) - {roster.evaluator_id})
            log.debug("Admitted %s at round %d", roster.name(peer.ids), peer.round)
        self.drift.see(peer)
        roster.notify()
        return True
