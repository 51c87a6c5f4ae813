"""A replica: the base model, with the ledger's entries applied to it. It knows no method."""

from collections.abc import Iterable
from functools import cache

import numpy as np
from torch import Tensor

from zo_fed.config.spec import ReplaySpec
from zo_fed.engine.hardware import Hardware, explaining_memory
from zo_fed.engine.sketch import sketch
from zo_fed.engine.storage import linear_matrices
from zo_fed.engine.weights import Weights
from zo_fed.models.learner import new_learner
from zo_fed.protocol import Entry
from zo_fed.protocol.encoding import decode_terms, family_of, rule_of
from zo_fed.tasks.task import ModuleTask
from zo_fed.zo.directions import DirectionSpace
from zo_fed.zo.scalings import SCALINGS
from zo_fed.zo.sketches import Sketch
from zo_fed.zo.terms import Family, Rule, flattened
from zo_fed.zo.update import Trajectory

# Directions folded into one pass over the weights. Each takes 12 bytes per block of noise.
_MOST_FOLDED = 2**14
_TOO_LARGE = "the model does not fit; try a smaller --model-dtype, or on GPUs --device-map=auto"


class Replica:
    """In a `private` one, no example can affect another's loss. `task` replaces the spec's."""

    def __init__(
        self,
        spec: ReplaySpec,
        hardware: Hardware,
        *,
        private: bool = False,
        task: ModuleTask | None = None,
    ) -> None:
        self.spec, self.hardware, self.round = spec, hardware, 0
        with explaining_memory(_TOO_LARGE):
            self.learner = new_learner(spec, hardware, private, task)
        self.weights = self.learner.weights
        # Of the last entry.
        self.family: Family | None = None
        self._rule, self._unwritten = Rule(), Trajectory(0, 0)
        self._total = flattened([], spec.seed)
        self.trained, self.space = cache(self._trained), cache(self._space)

    def sketch(self, family: Family, round: int | None = None) -> Sketch:
        """Of that family's tensors, in the rows that a round reads: by default, its own.

        Rounded weights have none. They cannot drift for long, as they are rebuilt from the ledger.
        """
        names = self.trained(family.tensors)
        if self.weights.rounded:
            return []
        matrices = [self.weights.exact[name] for name in names]
        return sketch(matrices, self.round if round is None else round)

    def apply(self, entries: Iterable[Entry]) -> None:
        """Take the steps of the next entries; with SGD, many in one pass over the weights."""
        self.queue(entries)
        self.write()

    def queue(self, entries: Iterable[Entry]) -> None:
        """Like `apply`, but the last steps may stay unwritten, to be folded with further ones."""
        for entry in entries:
            with explaining_memory(_TOO_LARGE):
                self._take_steps(entry, self.prepare(family_of(entry), rule_of(entry)), self._rule)
            self.round = entry.round

    def prepare(self, family: Family, rule: Rule) -> DirectionSpace:
        """For entries of this kind."""
        if (family, rule) != (self.family, self._rule):
            self.write()
            self.family, self._rule = family, rule
            self._unwritten = Trajectory(rule.momentum, rule.weight_decay)
        space = self.space(family)
        if rule.state_bytes:
            self.weights.require_exact("momentum, Adam or a preconditioner")
        return space

    def write(self) -> None:
        if self.family and self._unwritten.steps:
            with explaining_memory(_TOO_LARGE):
                self.weights.advance(self._unwritten, self.space(self.family))
            self._unwritten = Trajectory(self._rule.momentum, self._rule.weight_decay)

    def fork(self, family: Family) -> Weights:
        """Scratch weights, with their own copy of that family's tensors."""
        with explaining_memory("lower --local-update-steps, which takes a copy of the weights"):
            return self.weights.fork(self.trained(family.tensors))

    def _take_steps(self, entry: Entry, space: DirectionSpace, rule: Rule) -> None:
        steps = [[decode_terms(terms) for terms in step.terms] for step in entry.steps]
        if rule.name == "total":
            old_keys, old = self._total
            self._total = flattened([terms for step in steps for terms in step], self.spec.seed)
            keys, where = np.unique(np.r_[old_keys, self._total[0]], return_inverse=True)
            change = np.bincount(where, np.r_[-old, self._total[1]], len(keys))
            self._unwritten = self._unwritten.step(keys[change != 0], change[change != 0], -1.0)
            steps = []
        for step in steps:
            keys, coefficients = flattened(step, self.spec.seed)
            if rule.name == "adam":
                self.weights.advance_adam(keys, coefficients, space, entry.lr, rule)
            else:
                self._unwritten = self._unwritten.step(keys, coefficients, entry.lr)
        if rule.preconditioning is not None or len(self._unwritten.keys) >= _MOST_FOLDED:
            self.write()
        if rule.preconditioning is not None and steps:
            self.weights.precondition(space.terms(keys, coefficients), space, rule.preconditioning)

    def _trained(self, default: str) -> dict[str, Tensor]:
        """The tensors that a family's directions lie in, in the order of their names."""
        tensors = dict(sorted(self.learner.trainable(default).items()))
        with explaining_memory(_TOO_LARGE):
            self.weights.prepare_to_train(tensors)
        return tensors

    def _space(self, family: Family) -> DirectionSpace:
        """Its scaling follows from the weights as they are when it is first used."""
        tensors = self.trained(family.tensors)
        if family.scaling:
            self.weights.require_exact("a mask or a scaling of the directions")
        factors = SCALINGS[family.scaling](tensors, family.level) if family.scaling else {}
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        transposed = [name for name, it_is in linear_matrices(self.learner.model).items() if it_is]
        return DirectionSpace(family, shapes, self.hardware.device, factors, transposed)
