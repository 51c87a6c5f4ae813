"""A replica: the base model, with the ledger's entries applied to it."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from zo_fed.config.options import Spec
from zo_fed.engine import trainable
from zo_fed.engine.architectures import longest_prompt
from zo_fed.engine.forward import Engine
from zo_fed.engine.hardware import Hardware, explaining_memory
from zo_fed.engine.loading import fingerprint, load_model, load_tokenizer
from zo_fed.engine.weights import Weights
from zo_fed.errors import InputError
from zo_fed.protocol import Entry
from zo_fed.zo.addresses import direction_keys
from zo_fed.zo.directions import Directions
from zo_fed.zo.methods import METHODS
from zo_fed.zo.update import Trajectory

# Directions folded into one pass over the weights. Each takes 12 bytes per block of noise.
_MOST_FOLDED = 2**14
_TOO_LARGE = "the model does not fit; on a GPU, try half precision with --offload, or --device=cpu"


class Replica:
    def __init__(self, spec: Spec, hardware: Hardware) -> None:
        self.spec, self.round = spec, 0
        self._hardware = hardware
        with explaining_memory(_TOO_LARGE):
            self.model = load_model(spec.large_model, hardware.home)
            self.weights = Weights(self.model, hardware)
        self.tokenizer = load_tokenizer(spec.large_model)
        self.fingerprint = fingerprint(self.model, self.tokenizer)
        if spec.max_length > (limit := longest_prompt(self.model.config)):
            raise InputError(
                f"--max-length={spec.max_length} is over the model's {limit} positions"
            )

        self.method = METHODS[spec.method]
        if self.method.upper_matrices and spec.trainable is None:
            tensors = trainable.upper_matrices(self.model)
        else:
            tensors = trainable.matching(
                self.model, "*" if spec.trainable is None else spec.trainable
            )
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        scales = trainable.relative_scales(tensors) if self.method.relative else {}
        on = {
            device: Directions(spec.perturbation, spec.rank, shapes, device, scales)
            for device in {hardware.device, hardware.home}
        }
        self.directions, self._home_directions = on[hardware.device], on[hardware.home]
        self.trained = [self.weights.exact[name] for name in sorted(tensors)]
        self._unwritten = self.at_rest()

    @cached_property
    def engine(self) -> Engine:
        """Once this exists, `model` runs through it alone."""
        return Engine(self.model, self.weights, self._hardware)

    def at_rest(self) -> Trajectory:
        return Trajectory(self.spec.momentum, self.spec.weight_decay)

    def apply(self, entries: Iterable[Entry]) -> None:
        """Take the steps of the next entries, many of them in one pass over the weights."""
        self.take(entries)
        self._write()

    def take(self, entries: Iterable[Entry]) -> None:
        """Like `apply`, but the last steps may stay unwritten, to be folded with further ones."""
        for entry in entries:
            assert entry.round == self.round + 1
            for index, step in enumerate(entry.steps):
                keys = direction_keys(self.spec.seed, entry.round, index, len(step.slopes))
                self._unwritten = self._unwritten.step(keys, np.array(step.slopes), entry.lr)
            self.round = entry.round
            if len(self._unwritten.keys) >= _MOST_FOLDED:
                self._write()

    def _write(self) -> None:
        if len(self._unwritten.keys):
            with explaining_memory(_TOO_LARGE):
                self.weights.advance(self._unwritten, self._home_directions)
            self._unwritten = self.at_rest()
