"""A copy of a model whose parameters are placeholders, which read an overlay as they are used.

So a probe writes nothing, and only one perturbed tensor exists at a time. A linear layer or a
lookup goes to the products that the packed engine uses too. Any other function is given the tensor
itself. Under `vmap`, one pass runs several probes, and whatever no probe has reached yet runs once.
"""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import Overlay
from zo_fed.engine.products import Product, multiply
from zo_fed.engine.storage import is_adapter, linear_matrices

# What to compute, from the calling thread's model.
Job = Callable[[Any], Tensor]

# Where `vmap` has no rule for a function, it loops.
warnings.filterwarnings("ignore", "There is a performance drop")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "layout", "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}


class WritesParameters(Exception):
    """A forward pass that changes the model's parameters."""


@dataclass
class Reading:
    """How the placeholders are read in one pass."""

    overlay: Overlay
    hardware: Hardware
    linear: Mapping[str, bool]
    # Under `vmap`, the tensor that it maps over.
    mapped: Tensor | None = None
    # Otherwise the overlay's probe to read. With `formed`, whole tensors are kept for the next.
    probe: int = 0
    formed: dict[str, Tensor] | None = None
    # By a matrix's name, the only outputs that matter. The others are 0.
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def by_copy(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply a function whose input and output have a first axis for the copies, or of 1."""
        if self.mapped is None:
            return function(x[None])[0]
        y: Tensor = _ByCopy.apply(function, x, self.mapped)  # type: ignore[no-untyped-call]
        return y

    def whole(self, parameter: "Placeholder") -> Tensor:
        name = parameter.key

        def form(_: Tensor) -> Tensor:
            copies = self.overlay.copies(name).view(-1, *parameter.shape)
            # Never the weights themselves, which a model could write through a view.
            return copies if self.overlay.probing(name) else copies.clone()

        if self.formed is None:
            return self.by_copy(form, _NOTHING)
        if name not in self.formed:
            self.formed[name] = form(_NOTHING)
        return self.formed[name][min(self.probe, len(self.formed[name]) - 1)]

    def rows(self, parameter: "Placeholder", rows: Tensor) -> Tensor:
        def read(indices: Tensor) -> Tensor:
            if len(indices) > 1:
                raise RuntimeError("each copy looks up other rows")
            return self.overlay.copies(parameter.key, indices.flatten())

        return self.by_copy(read, rows).view(*rows.shape, -1)

    def product(self, x: Tensor, product: Product) -> Tensor:
        overlay = self.overlay
        probes = overlay.probing(product.weight) or overlay.probing(product.bias)
        hardware = self.hardware
        if product.weight not in self.linear or is_adapter(
            product.weight
        ):  # as a head, or a router
            hardware = Hardware(hardware.device)

        def multiplied(x: Tensor) -> Tensor:
            rows = x.reshape(len(x), -1, x.shape[-1]).float()
            if (outputs := self.outputs.get(product.weight)) is not None:
                few = rows @ overlay.copies(product.weight, outputs).mT
                if product.bias:
                    few = few + overlay.copies(product.bias)[..., outputs]
                y = few.new_zeros(*few.shape[:2], overlay.weights.shapes[product.weight][0])
                y[..., outputs] = few
            else:
                rows = rows.expand(len(probes), -1, -1) if probes else rows
                y = multiply(product, rows, overlay, hardware)
            return y.reshape(len(y), *x.shape[1:-1], y.shape[-1])

        return self.by_copy(multiplied, x)


class _Cursor(threading.local):
    reading: Reading


cursor, _NOTHING = _Cursor(), torch.zeros(())


class _ByCopy(torch.autograd.Function):
    """Step outside `vmap` for one function, which sees all copies at once."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is differentiated."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int | None]:
        (function, x, _), axis = arguments, in_dims[1]
        y = function(x[None] if axis is None else x.movedim(axis, 0))
        return (y, 0) if len(y) == info.batch_size else (y[0], None)


class Placeholder(Tensor):
    """It has no memory, so code that goes around PyTorch's functions fails and cannot mislead."""

    key: str

    @staticmethod
    def of(name: str, shape: torch.Size, device: torch.device) -> "Placeholder":
        new = Tensor._make_wrapper_subclass(Placeholder, shape, dtype=torch.float32, device=device)
        new.key = name
        return new

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        if cursor.reading.formed is None and (y := _shortcut(function, args, kwargs)) is not None:
            return y
        return _on_whole_tensors(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For TorchScript and extensions, which are below `vmap`."""
        if cursor.reading.mapped is not None:
            raise RuntimeError("a parameter was used below vmap")
        return _on_whole_tensors(function, args, kwargs)


def _shortcut(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The uses of a large tensor that need no whole copy of it."""
    reading, held = cursor.reading, [isinstance(value, Placeholder) for value in args]
    if function is functional.linear and not kwargs and held[:2] == [False, True]:
        x, weight, bias = args[0], args[1], args[2] if args[2:] else None
        if weight.ndim == 2 and (bias is None or held[2]):
            return reading.product(x, Product(weight.key, None if bias is None else bias.key))
    elif function is torch.addmm and not kwargs and held == [True, False, True]:
        bias, x, weight = args
        if reading.linear.get(weight.key):  # GPT-2's
            return reading.product(x, Product(weight.key, bias.key, transposed=True))
    elif function is functional.embedding and held == [False, True]:
        if args[0].numel() and not kwargs.get("max_norm"):
            return reading.rows(args[1], args[0])
    elif function is Tensor.__getitem__ and held[0] and args[0].ndim == 3:
        stack, index = args  # one expert's matrix
        if isinstance(index, Tensor) and index.ndim == 0 and index.dtype == torch.long:
            height = stack.shape[1]
            return reading.rows(stack, index * height + torch.arange(height, device=stack.device))
    return None


def _on_whole_tensors(function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", "").partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__")
    in_place |= name in ("__set__", "__setitem__") or bool(kwargs and kwargs.get("max_norm"))
    if in_place and (isinstance(args[0], Placeholder) or function is functional.embedding):
        raise WritesParameters
    args, kwargs = tree_map_only(Placeholder, cursor.reading.whole, (args, kwargs or {}))
    return function(*args, **kwargs)


class Shell:
    """Each thread has a copy of its own, since a forward pass or a hook may change a module."""

    def __init__(self, model: nn.Module, hardware: Hardware) -> None:
        self._model, self._hardware, self._thread = model, hardware, threading.local()
        self.linear = linear_matrices(model)
        # Transformers' buffers are constants or caches. Any other module's may be state.
        self._restores = not any(isinstance(each, PreTrainedModel) for each in model.modules())

    def run(self, job: Job, overlay: Overlay, hardware: Hardware | None = None) -> Tensor:
        """At an overlay with one probe, or none."""
        with self._reading(Reading(overlay, hardware or self._hardware, self.linear)) as model:
            return job(model)

    def in_turn(self, job: Job, overlay: Overlay) -> Tensor:
        """At each of its probes, from whole tensors that are formed at once. For a small model."""
        assert overlay.probes is not None
        reading, results = Reading(overlay, self._hardware, self.linear, formed={}), []
        for probe in range(len(overlay.probes)):
            with self._reading(replace(reading, probe=probe)) as model:
                results.append(job(model))
        return torch.stack(results)

    def vectorised(
        self, job: Callable[[Any, Tensor], Tensor], overlay: Overlay, values: Tensor
    ) -> Tensor:
        """One pass with a copy for each of `values`, and for each probe if the overlay has any.

        It raises for a model that `vmap` cannot run, such as one that routes tokens to experts.
        """

        def each(value: Tensor) -> Tensor:
            cursor.reading.mapped = value
            return job(model, value)

        with self._reading(Reading(overlay, self._hardware, self.linear)) as model:
            try:
                results: Tensor = torch.vmap(each)(values)
            except Exception:
                del self._thread.model  # which may have kept a tensor of that pass
                raise
        return results

    @contextmanager
    def _reading(self, reading: Reading) -> Iterator[nn.Module]:
        device = self._hardware.device
        if is_new := not hasattr(self._thread, "model"):
            parameters = self._model.named_parameters()
            hollow = {id(p): Placeholder.of(name, p.shape, device) for name, p in parameters}
            self._thread.model = copy.deepcopy(self._model, hollow)
            self._thread.buffers = list(self._model.named_buffers(remove_duplicate=False))
        model = self._thread.model
        for name, buffer in self._thread.buffers if is_new or self._restores else ():
            owner, _, own = name.rpartition(".")
            setattr(model.get_submodule(owner), own, buffer.to(device, copy=True))
        cursor.reading = reading
        try:
            with torch.no_grad():
                yield model
        finally:
            del cursor.reading
