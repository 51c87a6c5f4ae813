"""The processes of one client under `torchrun` or `accelerate launch`.

Each holds a whole replica and runs the same code on the same messages. They divide each batch, and
exchange its losses. A group of one imports nothing.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from zo_fed.engine.options import started_in_process_group
from zo_fed.errors import RunError
from zo_fed.tasks.batches import Batch, Pairs
from zo_fed.zo.terms import Array

Value = TypeVar("Value")

# A client may wait for its turn as long as a run lasts. A process that dies closes its connections.
_PATIENCE = timedelta(days=20)


@dataclass(frozen=True)
class ProcessGroup:
    size: int = 1
    index: int = 0
    # Through which it waits for the leader: Gloo's, as NCCL's would keep a GPU busy meanwhile.
    _idle: Callable[[], Any] = lambda: None

    @property
    def leads(self) -> bool:
        """Whether this process speaks to the master."""
        return self.index == 0

    def agreed(self, decide: Callable[[], Value]) -> Value:
        """What the leader decides, in every process."""
        if self.size == 1:
            return decide()
        import torch.distributed

        box: list[Any] = [decide() if self.leads else None]
        with _together():
            torch.distributed.broadcast_object_list(box, 0, self._idle())
        decided: Value = box[0]
        return decided

    def gathered(self, own: Value) -> list[Value]:
        """Each process's, in their order."""
        if self.size == 1:
            return [own]
        from accelerate.utils import gather_object

        with _together():
            return list(gather_object([own]))

    def divided(self, losses_of: Callable[[Any], Array], batch: Batch | Pairs) -> Array:
        """`losses_of(batch)`, as `[probes, examples]`, with each process running some examples."""
        if self.size == 1:
            return losses_of(batch)
        losses = np.concatenate(self.of_parts(losses_of, batch), axis=1)
        return losses[:, np.argsort(np.concatenate(self._parts(batch)))]

    def of_parts(self, measure: Callable[[Any], Value], batch: Batch | Pairs) -> list[Value]:
        """What each process measures of its part of the batch, unless that is empty."""
        if self.size == 1:
            return [measure(batch)]
        own = self._parts(batch)[self.index].tolist()
        found = self.gathered(measure(batch.select(own)) if own else None)
        return [part for part in found if part is not None]

    def _parts(self, batch: Batch | Pairs) -> list[NDArray[np.intp]]:
        by_size = np.argsort(batch.sizes, kind="stable")
        return [by_size[index :: self.size] for index in range(self.size)]


@contextmanager
def joining_process_group(device: str) -> Iterator[ProcessGroup]:
    if not started_in_process_group():
        yield ProcessGroup()
        return
    # A group's threads abort the process if they outlast Python, so nothing may hold on to one.
    # Imported any later, `nn` would, in its default arguments.
    import torch.distributed.nn
    from accelerate import PartialState

    # On GPUs, this also makes the process's own the current one.
    state = PartialState(cpu=device == "cpu" or not torch.cuda.is_available(), timeout=_PATIENCE)
    idle = weakref.ref(torch.distributed.new_group(backend="gloo", timeout=_PATIENCE))
    yield ProcessGroup(state.num_processes, state.process_index, idle)
    state.destroy_process_group()


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise RunError("another process of this client has stopped") from None
