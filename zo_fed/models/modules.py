"""Any `torch.nn.Module` under probes, through its own forward.

It always runs in evaluation mode, on copies of its buffers: dropout is off and batch-norm
statistics stay as they are, so a replica depends on the ledger alone.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from zo_fed.engine.general import factored
from zo_fed.engine.general.passes import Passes
from zo_fed.engine.general.shell import WritesParameters
from zo_fed.engine.hardware import Hardware, explaining_memory
from zo_fed.engine.overlay import LayerProbes, Probes
from zo_fed.engine.quantized import FORMATS
from zo_fed.engine.weights import Weights
from zo_fed.errors import InputError
from zo_fed.models import trainable
from zo_fed.models.options import ModelOptions
from zo_fed.models.pins import pins
from zo_fed.models.scored import Scored, scored
from zo_fed.tasks.batches import Pairs
from zo_fed.tasks.options import Kind
from zo_fed.tasks.task import ModuleTask
from zo_fed.zo.factors import Factors
from zo_fed.zo.terms import Array

_ADVICE = "lower --train-batch-size or --memory-budget"
# A guess at a pass's activations, as a multiple of its input.
_ACTIVATIONS = 64
# A float32 loss that is smaller says too little about its margin.
_LEAST_LOSS = 1e-3


class ModuleLearner:
    """A forward or a loss may mix a batch's examples, so a batch is never split. In a `private`
    run, each example is a batch."""

    tokenizer, headline = None, "accuracy"
    kind: Kind = "classifier"  # which matters only to text
    labels: Sequence[str] = ()

    def __init__(
        self, task: ModuleTask, options: ModelOptions, hardware: Hardware, private: bool
    ) -> None:
        self._task, self._options, self._hardware = task, options, hardware
        self._private = private
        if len(hardware.memory) > 1:
            raise InputError(
                f"--device-map is for pretrained models, and {options.dataset} has none"
            )
        if hardware.storage in FORMATS:
            raise InputError(f"--model-dtype={hardware.storage} is for pretrained models")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(options.seed)
            self.model = task.model().float().eval().to(hardware.device)
        for parameter in self.model.parameters():
            parameter.data = parameter.data.contiguous()
        self.pins = pins(self.model, None)
        self.weights = Weights(self.model, replace(hardware, storage="float32"))

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self.model, self.weights, self._hardware, self._private)

    def start_engine(self) -> str:
        return "general"

    def trainable(self, default: str = "") -> dict[str, Tensor]:
        free = {name for name, tensor in self.model.named_parameters() if tensor.requires_grad}
        chosen = trainable.matching(self.model, self._options.trainable, free.__contains__)
        if default == "upper-outputs":
            return trainable.linear_weights(chosen, [self.model])
        return chosen

    def losses(self, batch: Pairs, probes: Probes) -> Array:
        """Each example's loss at each probe: `[probes, examples]`."""
        batches = [Pairs([pair]) for pair in batch.examples] if self._private else [batch]
        collated = [self._collate(each) for each in batches]
        jobs = [partial(self._objective, *each) for each in collated]
        with explaining_memory(_ADVICE):
            losses: Array = self._passes.outcomes(jobs, list(map(_size, collated)), probes)[0]
        return losses

    def passes(self, batch: Pairs, probes: Probes) -> float:
        return len(batch) * len(probes.keys)

    def factors(self, batch: Pairs, probes: LayerProbes) -> Factors:
        """The loss is taken for a cross-entropy, whose slope is its margin's times the chance of a
        wrong answer."""
        collated = inputs, targets = self._collate(batch)
        probed = factored.Probed(
            lambda m: self._objective(inputs, targets, m)[0], len(batch), _size(collated)
        )
        with explaining_memory(_ADVICE):
            of_losses = factored.measure(self._passes, probed, probes, self._hardware.workers)
        losses = of_losses.margins.clip(min=1e-30)
        wrongness = -np.expm1(-losses.clip(min=_LEAST_LOSS))[:, None]
        layers = [replace(layer, slopes=layer.slopes / wrongness) for layer in of_losses.layers]
        return replace(of_losses, layers=layers, margins=losses + np.log(-np.expm1(-losses)))

    def score(self, batches: Iterable[Pairs]) -> Scored:
        """Each example's loss at w, and the accuracy if the model is a classifier."""

        def figures(batch: Pairs, model: nn.Module) -> Tensor:
            inputs, targets = self._collate(batch)
            output = self._output(model, inputs)
            classes = [] if (own := _predicted(output, targets)) is None else [targets, own]
            return torch.stack([self._each_loss(output, targets), *classes])

        each = [self._passes.outcomes([partial(figures, batch)], [], None) for batch in batches]
        return scored(np.concatenate(each, axis=2)[:, 0])

    def stock_loss(self, model: nn.Module, batch: Pairs) -> Tensor:
        inputs, targets = self._collate(batch)
        return self._loss(self._output(model, inputs), targets).mean()

    def become_adapter(self) -> None:
        raise InputError(f"--adapter is for language models, and {self._options.dataset} has none")

    def finished(self, dtype: torch.dtype, merge: bool) -> nn.Module:
        return self.model.to(dtype)

    def save(self, folder: Path, dtype: torch.dtype, merge: bool) -> None:
        save_model(self.finished(dtype, merge), str(folder / "model.safetensors"))

    def _collate(self, batch: Pairs) -> Any:
        return tree_map_only(Tensor, self._placed, default_collate(list(batch.examples)))

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(
            self._hardware.device, torch.float32 if tensor.is_floating_point() else None
        )

    def _output(self, model: nn.Module, inputs: Any) -> Any:
        own = tree_map_only(Tensor, Tensor.clone, inputs)  # since a model may work in place
        try:
            output = model(**own) if isinstance(own, dict) else model(own)
        except WritesParameters:
            raise InputError("the model changes its own parameters in a forward pass") from None
        return tree_map_only(Tensor, self._placed, output)

    def _objective(self, inputs: Any, targets: Any, model: nn.Module) -> Tensor:
        """`[1, examples]`"""
        output = self._output(model, inputs)
        if self._options.objective == "loss":
            return self._each_loss(output, targets)[None]
        if (predicted := _predicted(output, targets)) is None:
            raise InputError("--objective=metric needs a model that gives a score for each class")
        return predicted.ne(targets).float()[None]

    def _each_loss(self, output: Any, targets: Any) -> Tensor:
        """`[examples]`. A loss that gives their mean is asked about each alone."""
        losses = self._loss(output, targets)
        if losses.dim():
            return losses.reshape(len(losses), -1).mean(1)
        count = len(next(leaf for leaf in tree_leaves(targets) if isinstance(leaf, Tensor)))
        picks = (itemgetter(slice(at, at + 1)) for at in range(count))
        alone = (tree_map_only(Tensor, pick, (output, targets)) for pick in picks)
        return torch.stack([self._loss(*pair) for pair in alone])

    def _loss(self, output: Any, targets: Any) -> Tensor:
        """A Transformers model gives an object with logits. A loss may take either of the two."""
        try:
            return self._task.loss(output, targets)
        except (TypeError, AttributeError, KeyError):
            if not hasattr(output, "logits"):
                raise
        return self._task.loss(output.logits, targets)


def _size(collated: Any) -> int:
    return _ACTIVATIONS * sum(x.nbytes for x in tree_leaves(collated) if isinstance(x, Tensor))


def _predicted(output: Any, targets: Any) -> Tensor | None:
    """The likeliest classes, if this is a classifier's output."""
    logits = getattr(output, "logits", output)
    if not (isinstance(logits, Tensor) and isinstance(targets, Tensor)):
        return None
    has_classes = logits.dim() == 2 and logits.shape[1] > 1
    if has_classes and targets.dim() == 1 and not targets.is_floating_point():
        return logits.argmax(1)
    return None
