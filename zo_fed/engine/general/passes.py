"""Run jobs on a model's shell at some probes, in the fewest passes that memory allows."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from zo_fed.engine.general.shell import Job, Shell
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.micro_batches import join_parts, with_anchor
from zo_fed.engine.overlay import Overlay, Probes
from zo_fed.engine.weights import Weights
from zo_fed.engine.workers import spread
from zo_fed.zo.terms import Array

log = logging.getLogger(__name__)


class Passes:
    """In `isolated` ones, how a job runs never depends on earlier jobs."""

    def __init__(
        self, model: nn.Module, weights: Weights, hardware: Hardware, isolated: bool
    ) -> None:
        self.shell, self.weights, self.hardware = Shell(model, hardware), weights, hardware
        self._isolated, self.can_vectorise = isolated, True
        self._sizes = {name: 4 * tensor.numel() for name, tensor in model.named_parameters()}
        self._kernels = {name for name, tensor in model.named_parameters() if tensor.dim() > 3}

    def outcomes(self, jobs: Sequence[Job], sizes: Sequence[int], probes: Probes | None) -> Array:
        """`[figures, probes, examples]`, from jobs that each give `[figures, some examples]`.

        The first figure is the loss. `sizes` are the bytes of each job's activations.
        """
        workers = self.hardware.workers
        if probes is None:
            at_w = spread(lambda job: self.shell.run(job, Overlay(self.weights)), jobs, workers)
            return torch.cat(at_w, 1)[:, None].cpu().double().numpy()
        start, dense = probes.start(self.weights), {*probes.space.names} - probes.space.factored
        shares_products = bool(self.shell.linear.keys() - dense)
        # On a CPU, several probes of a convolution at once are slower than each in turn.
        pays = shares_products and self._kernels.isdisjoint(probes.space.names)
        vectorises = self.can_vectorise and (pays or self.hardware.batched or self._isolated)
        anchored = vectorises and shares_products and self.hardware.rounds
        # Alone, each probe's rounding would drown its slope.
        alone = self.hardware.in_float32() if shares_products else self.hardware

        def run(work: tuple[Job, slice]) -> Tensor:
            job, own = work[0], with_anchor(work[1], anchored)
            results = None
            if vectorises and len(own) > 1:
                copies = torch.arange(len(own), device=self.hardware.device)
                results = self.vectorised(lambda m, _: job(m), probes.onto(start, own), copies)
            if results is None:
                results = self._in_turn(job, own, probes, start, alone)
            return results.transpose(0, 1)

        formed = max((self._sizes[name] for name in dense & self.shell.linear.keys()), default=0)
        parts = []
        for size in sizes:
            each = size + formed * self.hardware.batched if vectorises else self._bytes
            room = max(1, self.hardware.budget // max(1, each) - anchored)
            spare_workers = workers if self._isolated else -(-workers // len(jobs))
            parts.append(_parts(len(probes.keys), room, spare_workers, fewest=1 + anchored))
        work = [(job, part) for job, own in zip(jobs, parts, strict=True) for part in own]
        done = iter(spread(run, work, workers))
        columns = [join_parts(list(islice(done, len(own))), anchored) for own in parts]
        return torch.cat(columns, 2).cpu().double().numpy()

    def vectorised(
        self, job: Callable[[Any, Tensor], Tensor], overlay: Overlay, values: Tensor
    ) -> Tensor | None:
        """None if the model does not allow it. A real fault then shows in the plain passes."""
        if self.can_vectorise:
            try:
                return self.shell.vectorised(job, overlay, values)
            except Exception as error:
                log.debug("This model runs its probes one at a time: %r", error)
                self.can_vectorise = self._isolated
        return None

    @property
    def _bytes(self) -> int:
        return sum(self._sizes.values())

    def _in_turn(
        self, job: Job, own: list[int], probes: Probes, start: Overlay, hardware: Hardware
    ) -> Tensor:
        if len(own) > 1 and len(own) * self._bytes <= hardware.budget and not hardware.rounds:
            return self.shell.in_turn(job, probes.onto(start, own))
        return torch.stack([self.shell.run(job, probes.onto(start, [n]), hardware) for n in own])


def _parts(count: int, room: int, workers: int, fewest: int) -> list[slice]:
    number = min(max(-(-count // room), workers), max(1, count // fewest))
    return [slice(n * count // number, (n + 1) * count // number) for n in range(number)]
