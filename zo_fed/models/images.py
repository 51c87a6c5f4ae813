"""A pretrained image classifier with its task."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from zo_fed.engine.general import class_token, factored
from zo_fed.engine.general.passes import Passes
from zo_fed.engine.hardware import MEMORY_ADVICE, Hardware, explaining_memory
from zo_fed.engine.overlay import LayerProbes, Probes
from zo_fed.engine.workers import spread
from zo_fed.models.options import ModelOptions
from zo_fed.models.pretrained import Pretrained
from zo_fed.models.scored import Scored, scored
from zo_fed.tasks.batches import Pairs
from zo_fed.tasks.task import ImageTask
from zo_fed.zo.factors import Factors, joined
from zo_fed.zo.terms import Array

# A pass's activations, as a multiple of its pixels. That is about right for ViT and for ResNet-50.
_ACTIVATIONS = 16

Group = tuple[Tensor, Tensor]  # pixels and labels


class ImageLearner(Pretrained):
    tokenizer, headline = None, "accuracy"

    def __init__(
        self, task: ImageTask, options: ModelOptions, hardware: Hardware, private: bool
    ) -> None:
        super().__init__(options, hardware, task.labels)
        self._hardware, self._private = hardware, private

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self.model, self.weights, self._hardware, self._private)

    def start_engine(self) -> str:
        return "general"

    def losses(self, batch: Pairs, probes: Probes) -> Array:
        """Each example's loss at each probe: `[probes, examples]`."""
        losses, true, predicted = self._outcomes(batch, probes)
        return np.asarray(losses if self._options.objective == "loss" else true != predicted, float)

    def passes(self, batch: Pairs, probes: Probes) -> float:
        return len(batch) * len(probes.keys)

    def factors(self, batch: Pairs, probes: LayerProbes) -> Factors:
        def measure(group: Group) -> Factors:
            pixels, labels = group
            if self.model.config.model_type in class_token.ARCHITECTURES:
                return class_token.ClassTokenProber(self._passes, pixels, labels, probes).measure()
            return factored.measure(
                self._passes,
                factored.Probed(partial(_margins, *group), len(labels), _size(group)),
                probes,
            )

        with explaining_memory(MEMORY_ADVICE):
            parts = spread(measure, self._groups(batch), self._hardware.workers)
        return self.with_logits_size(joined(parts), probes)

    def score(self, batches: Iterable[Pairs]) -> Scored:
        return scored(np.concatenate([self._outcomes(batch, None) for batch in batches], 2)[:, 0])

    def stock_loss(self, model: nn.Module, batch: Pairs) -> Tensor:
        return _figures(*self._collate(batch), model)[0].mean()

    def _outcomes(self, batch: Pairs, probes: Probes | None) -> Array:
        groups = self._groups(batch, alone=self._private and probes is not None)
        jobs = [partial(_figures, *group) for group in groups]
        with explaining_memory(MEMORY_ADVICE):
            return self._passes.outcomes(jobs, list(map(_size, groups)), probes)

    def _groups(self, batch: Pairs, alone: bool = False) -> list[Group]:
        (pixels, labels), workers = self._collate(batch), self._hardware.workers
        passes = -(-_size((pixels, labels)) // self._hardware.budget)
        count = len(batch) if alone else min(len(batch), -(-passes // workers) * workers)
        return list(zip(pixels.tensor_split(count), labels.tensor_split(count), strict=True))

    def _collate(self, batch: Pairs) -> Group:
        def prepared(pair: tuple[Any, int]) -> Tensor:
            pixels: Tensor = self.preprocessor(pair[0](), return_tensors="pt")["pixel_values"]
            return pixels

        pixels = torch.cat(spread(prepared, batch.examples, self._hardware.workers))
        labels = torch.tensor([label for _, label in batch.examples])
        return pixels.to(self._hardware.device, torch.float32), labels.to(self._hardware.device)


def _figures(pixels: Tensor, labels: Tensor, model: nn.Module) -> Tensor:
    """Each example's loss, its label and its predicted label."""
    logits = model(pixels).logits
    return torch.stack([cross_entropy(logits, labels, reduction="none"), labels, logits.argmax(1)])


def _margins(pixels: Tensor, labels: Tensor, model: nn.Module) -> Tensor:
    return factored.margins_of(model(pixels).logits, labels)


def _size(group: Group) -> int:
    return _ACTIVATIONS * group[0].nbytes
