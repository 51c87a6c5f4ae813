"""First-order federated training, to compare with: FedAvg, and FedOpt's three adaptive servers.

Its entries hold no slopes. A replica takes one by training that round again, from the same data.
"""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from zo_fed.federation.replica import Replica
from zo_fed.protocol import Entry, Instruction, Measurement, Step
from zo_fed.tasks.shares import Shares
from zo_fed.zo.schedules import sampled

_EPSILON = 1e-8


class Baseline:
    """It must be made before the replica's engine has run, which rewires the model."""

    def __init__(self, replica: Replica, shares: Shares) -> None:
        self._replica, self._spec, self._shares = replica, replica.spec, shares
        model, trained = replica.learner.model, set(replica.learner.trainable().values())
        # The stock model, on the replica's own memory.
        twins = {id(p): nn.Parameter(p.data, p in trained) for p in model.parameters()}
        self._model = copy.deepcopy(model, dict(twins))
        self._weights = [twin for twin in twins.values() if twin.requires_grad]
        self._moments: list[tuple[Tensor, Tensor]] = []
        # The mean change of the round under way, and its clients' measurements.
        self._trained: tuple[list[Tensor], dict[int, Measurement]] | None = None

    def measure(self, instruction: Instruction) -> list[Measurement]:
        _, measured = self._trained = self._trained or self._train(instruction.lr)
        steps = [Step()] * self._spec.local_update_steps
        # Nobody can stand in here, for an entry does not say who did.
        nobody = (
            Measurement(place=place, steps=steps, loss=math.inf) for place in instruction.places
        )
        return [measured.get(absent.place, absent) for absent in nobody]

    def take(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._apply(entry)

    @torch.no_grad()
    def _apply(self, entry: Entry) -> None:
        """Algorithm 2 of Reddi et al., arXiv:2003.00295, with both moments from 0."""
        spec, (changes, _) = self._spec, self._trained or self._train(entry.lr)
        assert spec.server_lr is not None
        if spec.method != "fedavg" and not self._moments:
            self._moments = [(torch.zeros_like(w), torch.zeros_like(w)) for w in self._weights]
        for index, (weight, change) in enumerate(zip(self._weights, changes, strict=True)):
            if spec.method != "fedavg":
                mean, squares = self._moments[index]
                square = change.square()
                if spec.method == "fedadagrad":
                    squares += square
                elif spec.method == "fedyogi":
                    squares -= (1 - spec.beta2) * square * (squares - square).sign()
                else:
                    squares.lerp_(square, 1 - spec.beta2)
                change = mean.lerp_(change, 1 - spec.beta1) / (squares.sqrt() + _EPSILON)
            weight.add_(change, alpha=spec.server_lr)
        self._replica.round, self._trained = entry.round, None

    @torch.no_grad()
    def _train(self, lr: float) -> tuple[list[Tensor], dict[int, Measurement]]:
        spec, round = self._spec, self._replica.round + 1
        places = sampled(spec, round)
        sizes = [len(self._shares.of(p)[1]) if spec.weighting == "examples" else 1 for p in places]
        shared = [weight.clone() for weight in self._weights]
        changes, measured = [torch.zeros_like(weight) for weight in shared], {}
        for place, size in zip(places, sizes, strict=True):
            measured[place] = self._local_steps(round, place, lr)
            for change, weight, start in zip(changes, self._weights, shared, strict=True):
                change.add_(weight.sub_(start), alpha=size / sum(sizes))
                weight.copy_(start)
        return changes, measured

    @torch.enable_grad()
    def _local_steps(self, round: int, place: int, lr: float) -> Measurement:
        spec = self._spec
        optimizer = torch.optim.SGD(
            self._weights, lr, spec.momentum, weight_decay=spec.weight_decay
        )
        own = Measurement(place=place, weight_bytes=sum(w.nbytes for w in self._weights))
        for step in range(spec.local_update_steps):
            batch = self._shares.batch(round, place, step)
            loss = self._replica.learner.stock_loss(self._model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            own.steps.add()
            own.loss += loss.item() / spec.local_update_steps
            own.forward_passes += len(batch)
            own.cut += batch.cut
        return own
