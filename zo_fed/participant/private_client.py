"""The privacy stage on a client: of the data, a method sees only what the mechanism releases."""

from functools import partial
from typing import NoReturn

import numpy as np

from zo_fed.errors import InputError
from zo_fed.methods.method import Plan
from zo_fed.participant.client import Client, Workspace
from zo_fed.stages.privacy import Mechanism
from zo_fed.zo.terms import Array, DirectionKeys, Directions


class PrivateClient(Client):
    """Whatever a method makes of its answers is private too."""

    def __init__(
        self, workspace: Workspace, client_id: int, plan: Plan, mechanism: Mechanism
    ) -> None:
        super().__init__(workspace, client_id, plan)
        self._mechanism, self._releases = mechanism, 0
        self._picks: list[int] = []

    def probe(self, directions: Directions) -> tuple[Array, Array]:
        """The noisy means over a new, secret batch, as if that were one example."""
        spec, agreed = self._spec, self._replica.hardware.group.agreed
        if self._releases == spec.local_update_steps:
            self._refuse("probes more than once in a local step")
        self._releases += 1
        _, share = self._workspace.shares.of(self.id)

        # A dry run on no example counts the probes, so that the count tells nothing of the data.
        self._picks = []
        losses, slopes = self._estimate(directions)
        if picks := share[agreed(partial(self._mechanism.sample, len(share)))].tolist():
            self._picks = picks
            losses, slopes = self._estimate(directions)
        else:
            losses, slopes = losses[:0], slopes[:, :0]
        release = partial(self._mechanism.release, losses, slopes, spec.dp_clip)
        loss, means = agreed(partial(release, spec.train_batch_size))
        self._mean_losses[self._releases] = loss
        return np.array([loss]), means[:, None]

    def losses(self, *_: object, **__: object) -> NoReturn:
        self._refuse("reads single losses")

    def probe_layers(self, *_: object, **__: object) -> NoReturn:
        self._refuse("reads its examples' activations")

    def descend(self, *_: object, **__: object) -> NoReturn:
        self._refuse("backpropagates")

    def _losses_at(self, keys: DirectionKeys, lengths: Array) -> Array:
        if not self._picks:
            self._passes += self._spec.train_batch_size * len(keys)
            return np.zeros((len(keys), 1))
        batch = self._workspace.shares.of(self.id)[0].batch(self._picks)
        return self._run(batch, self._probes(keys, lengths))

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(f"--method={self._spec.method} {what}, which --dp-epsilon does not cover")
