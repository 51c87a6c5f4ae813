"""A replica: the base model, with the ledger's entries applied to it."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from zo_fed.config.options import Spec
from zo_fed.engine import trainable
from zo_fed.engine.hardware import Hardware, explaining_memory
from zo_fed.engine.language import LanguageLearner
from zo_fed.engine.modules import ModuleLearner
from zo_fed.engine.overlay import Probes
from zo_fed.engine.weights import Weights
from zo_fed.federation.steps import terms_of
from zo_fed.protocol import Entry
from zo_fed.tasks.custom import task_of
from zo_fed.tasks.task import ModuleTask
from zo_fed.zo.directions import Directions
from zo_fed.zo.estimators import Array
from zo_fed.zo.methods import METHODS
from zo_fed.zo.update import Adam, Trajectory

# Directions folded into one pass over the weights. Each takes 12 bytes per block of noise.
_MOST_FOLDED = 2**14
_TOO_LARGE = "the model does not fit; on a GPU, try --device-map=auto or --offload"


class Learner(Protocol):
    """A model with its task. Its batches are of its task's kind."""

    fingerprint: str
    weights: Weights

    @property
    def model(self) -> nn.Module: ...
    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None: ...
    def trainable(self) -> dict[str, Tensor]: ...
    def losses(self, batch: Any, probes: Probes) -> Array: ...
    def passes(self, batch: Any, probes: Probes) -> float: ...
    def score(self, batches: Iterable[Any]) -> tuple[Array, dict[str, float]]: ...
    def stock_loss(self, model: nn.Module, batch: Any) -> Tensor: ...
    def finished(self, dtype: torch.dtype, merge: bool) -> Any: ...
    def save(self, folder: Path, dtype: torch.dtype, merge: bool) -> None: ...


def _learner(spec: Spec, hardware: Hardware) -> Learner:
    if isinstance(task := task_of(spec), ModuleTask):
        return ModuleLearner(task, spec, hardware)
    return LanguageLearner(task, spec, hardware)


class Replica:
    def __init__(self, spec: Spec, hardware: Hardware) -> None:
        self.spec, self.round, self.team = spec, 0, hardware.team
        with explaining_memory(_TOO_LARGE):
            self.learner = _learner(spec, hardware)
        self.weights, self.fingerprint = self.learner.weights, self.learner.fingerprint
        self.method, tensors = METHODS[spec.method], self.learner.trainable()
        scales = trainable.relative_scales(tensors) if self.method.relative else {}

        @cache
        def directions_on(device: torch.device, names: tuple[str, ...]) -> Directions:
            shapes = {name: tensors[name].shape for name in names}
            return Directions(spec.perturbation, spec.rank, shapes, device, scales)

        self.directions = directions_on(hardware.device, tuple(tensors))
        # Entries are applied to each tensor where it lies.
        homes = {name: self.weights.exact[name].device for name in tensors}
        self._at_home = [
            directions_on(home, tuple(name for name in homes if homes[name] == home))
            for home in set(homes.values())
        ]
        self.trained = [self.weights.exact[name] for name in sorted(tensors)]
        self._unwritten = self.at_rest()

    def at_rest(self) -> Trajectory:
        return Trajectory(self.spec.momentum, self.spec.weight_decay)

    def apply(self, entries: Iterable[Entry]) -> None:
        """Take the steps of the next entries; with SGD, many in one pass over the weights."""
        self.take(entries)
        self.write()

    def take(self, entries: Iterable[Entry]) -> None:
        """Like `apply`, but the last steps may stay unwritten, to be folded with further ones."""
        spec = self.spec
        for entry in entries:
            assert entry.round == self.round + 1
            with explaining_memory(_TOO_LARGE):
                for index, step in enumerate(entry.steps):
                    keys, slopes = terms_of(step, spec, entry.round, index)
                    if spec.optimizer == "adam":
                        number = self.round * len(entry.steps) + index + 1
                        adam = Adam(spec.beta1, spec.beta2, spec.weight_decay)
                        for directions in self._at_home:
                            estimate = directions.terms(keys, slopes / len(keys))
                            self.weights.advance_adam(estimate, entry.lr, adam, number)
                    else:
                        self._unwritten = self._unwritten.step(keys, slopes, entry.lr)
                if self.method.preconditioned or len(self._unwritten.keys) >= _MOST_FOLDED:
                    self.write()
                if self.method.preconditioned:  # by the round's last step
                    last = self.directions.terms(keys, slopes / len(keys))
                    self.weights.precondition(last, self.directions, spec.hessian_smooth)
            self.round = entry.round

    def write(self) -> None:
        if len(self._unwritten.keys):
            with explaining_memory(_TOO_LARGE):
                for directions in self._at_home:
                    self.weights.advance(self._unwritten, directions)
            self._unwritten = self.at_rest()
