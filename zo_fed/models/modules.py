"""Any `torch.nn.Module` under probes, through its own forward.

It always runs in evaluation mode, on copies of its buffers: dropout is off and batch-norm
statistics stay as they are, so a replica depends on the ledger alone.
"""

import copy
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from zo_fed.engine.hardware import Hardware, explaining_memory
from zo_fed.engine.overlay import LayerProbes, Overlay, Probes
from zo_fed.engine.quantized import FORMATS
from zo_fed.engine.weights import Weights
from zo_fed.engine.workers import spread
from zo_fed.errors import InputError
from zo_fed.models import trainable
from zo_fed.models.module_factors import ModuleProber
from zo_fed.models.options import ModelOptions
from zo_fed.models.pins import pins
from zo_fed.tasks.batches import Pairs
from zo_fed.tasks.task import ModuleTask
from zo_fed.zo.factors import Factors
from zo_fed.zo.terms import Array

Parameters = dict[str, Tensor]


class ModuleLearner:
    tokenizer, headline = None, "accuracy"

    def __init__(
        self, task: ModuleTask, options: ModelOptions, hardware: Hardware, private: bool
    ) -> None:
        self._task, self._options, self._hardware = task, options, hardware
        self._private = private
        if len(hardware.memory) > 1:
            raise InputError(f"--device-map is for language models, and {options.dataset} has none")
        if hardware.storage in FORMATS:
            raise InputError(f"--model-dtype={hardware.storage} is for language models")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(options.seed)
            self.model = task.model().float().eval().to(hardware.device)
        for parameter in self.model.parameters():
            parameter.data = parameter.data.contiguous()
        self.pins = pins(self.model, None)
        self.weights = Weights(self.model, replace(hardware, storage="float32"))
        self._bytes = sum(weight.nbytes for weight in self.weights.exact.values())
        self._thread = threading.local()

    def trainable(self, default: str = "") -> dict[str, Tensor]:
        free = {name for name, tensor in self.model.named_parameters() if tensor.requires_grad}
        chosen = trainable.matching(self.model, self._options.trainable, free.__contains__)
        if default == "upper-outputs":
            return trainable.linear_weights(chosen, [self.model])
        return chosen

    def losses(self, batch: Pairs, probes: Probes) -> Array:
        """Each example's loss at each probe: `[probes, examples]`."""
        hardware, count = self._hardware, len(probes.keys)
        # A forward or a loss may mix a batch's examples, so in a private run each is a batch.
        batches = [Pairs([pair]) for pair in batch.examples] if self._private else [batch]
        collated = [self._collate(each) for each in batches]
        start = probes.start(self.weights)

        @torch.no_grad()
        def run(part: slice) -> Tensor:
            stacked = self._parameters(probes.onto(start, part), len(probes.keys[part]))
            at_probes = self._vectorised if self._private else self._in_turn
            return torch.cat([at_probes(stacked, *each) for each in collated], dim=1)

        size = min(-(-count // hardware.workers), max(1, hardware.budget // self._bytes))
        parts = [slice(first, first + size) for first in range(0, count, size)]
        with explaining_memory("lower --train-batch-size or --memory-budget"):
            losses = torch.cat(spread(run, parts, hardware.workers)).cpu()
        return losses.double().numpy()

    def passes(self, batch: Pairs, probes: Probes) -> float:
        return len(batch) * len(probes.keys)

    def factors(self, batch: Pairs, probes: LayerProbes) -> Factors:
        [parameters] = _unstacked(self._parameters(Overlay(probes.weights), 1))
        losses = partial(self._objective, parameters, *self._collate(batch))
        with explaining_memory("lower --train-batch-size"):
            return ModuleProber(self._shell, losses, len(batch)).measure(
                probes, self._hardware.workers
            )

    @torch.no_grad()
    def score(self, batches: Iterable[Pairs]) -> tuple[Array, dict[str, float]]:
        """Each example's loss at w, and the accuracy if the model is a classifier."""
        losses, hits = [], []
        [parameters] = _unstacked(self._parameters(Overlay(self.weights), 1))
        for batch in batches:
            inputs, targets = self._collate(batch)
            output = self._output(parameters, inputs)
            losses.append(self._each_loss(output, targets))
            if (own := _hits(output, targets)) is not None:
                hits.append(own)
        metrics = {"accuracy": torch.cat(hits).cpu().double().mean().item()} if hits else {}
        return torch.cat(losses).cpu().double().numpy(), metrics

    def stock_loss(self, model: nn.Module, batch: Pairs) -> Tensor:
        inputs, targets = self._collate(batch)
        args, kwargs = _arguments(inputs)
        return self._task.loss(model(*args, **kwargs), targets).mean()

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

    def _parameters(self, overlay: Overlay, count: int) -> Parameters:
        """Each parameter at each of the overlay's probes: `[probes, *its shape]`."""
        return {
            name: overlay.copies(name).expand(count, -1, -1).view(count, *parameter.shape)
            for name, parameter in self.model.named_parameters()
        }

    def _in_turn(self, stacked: Parameters, inputs: Any, targets: Any) -> Tensor:
        """`[probes, examples]`"""
        return torch.stack([self._objective(own, inputs, targets) for own in _unstacked(stacked)])

    def _vectorised(self, stacked: Parameters, inputs: Any, targets: Any) -> Tensor:
        """The same from one call for all probes, which is faster for a single example."""
        with suppress(RuntimeError):  # vmap refuses some models, as those that branch on values
            losses: Tensor = vmap(partial(self._objective, inputs=inputs, targets=targets))(stacked)
            return losses
        return self._in_turn(stacked, inputs, targets)

    def _output(self, parameters: Parameters, inputs: Any) -> Any:
        device, dtype = self._hardware.device, self._hardware.dtype
        # Copies, since a model may work in place.
        buffers = {name: own.to(device, copy=True) for name, own in self.model.named_buffers()}
        args, kwargs = _arguments(tree_map_only(Tensor, Tensor.clone, inputs))
        with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
            output = functional_call(self._shell(), parameters | buffers, args, kwargs)
        return tree_map_only(Tensor, self._placed, output)

    def _shell(self) -> nn.Module:
        """This thread's copy of the model, without weights. `functional_call` changes a module."""
        if not hasattr(self._thread, "shell"):
            empty = torch.empty(0, device=self._hardware.device)
            hollow = {id(p): nn.Parameter(empty.clone(), False) for p in self.model.parameters()}
            self._thread.shell = copy.deepcopy(self.model, hollow)
        shell: nn.Module = self._thread.shell
        return shell

    def _objective(self, parameters: Parameters, inputs: Any, targets: Any) -> Tensor:
        output = self._output(parameters, inputs)
        if self._options.objective == "loss":
            return self._each_loss(output, targets)
        if (hits := _hits(output, targets)) is None:
            raise InputError("--objective=metric needs a model that gives a score for each class")
        return 1 - hits

    def _each_loss(self, output: Any, targets: Any) -> Tensor:
        """`[examples]`. A loss that gives their mean is asked about each alone."""
        losses = self._task.loss(output, targets)
        if losses.dim():
            return losses.reshape(len(losses), -1).mean(1)
        count = len(next(leaf for leaf in tree_leaves(targets) if isinstance(leaf, Tensor)))
        picks = (itemgetter(slice(at, at + 1)) for at in range(count))
        alone = (tree_map_only(Tensor, pick, (output, targets)) for pick in picks)
        return torch.stack([self._task.loss(*pair) for pair in alone])


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})


def _unstacked(stacked: Parameters) -> Iterator[Parameters]:
    for values in zip(*stacked.values(), strict=True):
        yield dict(zip(stacked, values, strict=True))


def _hits(output: Any, targets: Any) -> Tensor | None:
    both = isinstance(output, Tensor) and isinstance(targets, Tensor)
    if (
        both
        and output.dim() == 2
        and output.shape[1] > 1
        and targets.dim() == 1
        and not targets.is_floating_point()
    ):
        hits: Tensor = (output.argmax(1) == targets).float()
        return hits
    return None
