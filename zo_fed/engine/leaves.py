"""Make a Transformers model read an overlay, by replacing the forward of its leaves.

The model's own code runs the pass, on hidden states `[copies, tokens, width]` that hold one copy
of the batch for each probe. Blocks below the first that a probe reaches run once, in the trunk.
"""

import re
import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zo_fed.engine import architectures
from zo_fed.engine.attention import Attention
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.kernels import ACTIVATIONS, IDENTITY, Activation
from zo_fed.engine.overlay import Overlay
from zo_fed.engine.packing import Pack
from zo_fed.engine.products import Product, multiply
from zo_fed.engine.taps import Nudge, Recording


@dataclass
class Trunk:
    """What all probes of a batch share, from one pass without them."""

    hidden: Tensor | None = None  # as it enters the first stage that they reach


@dataclass(frozen=True)
class Pass:
    overlay: Overlay
    pack: Pack
    attention: Attention
    blocks: range  # those that it runs
    copies: int = 1
    first_stage: int = 0  # from which the copies differ
    trunk: Trunk | None = None  # which this pass fills, if it is empty
    recording: Recording | None = None  # which this pass fills
    nudge: Nudge | None = None  # with which it gives no logits

    def copies_at(self, stage: int) -> int:
        return self.copies if stage >= self.first_stage else 1


class Cursor(threading.local):
    """Where the leaves find the pass that their thread is running."""

    current: Pass


class Leaves:
    """A model's replaced leaves. The model runs only through the engine afterwards."""

    def __init__(self, model: PreTrainedModel, hardware: Hardware) -> None:
        self.cursor = Cursor()
        self.product_of: dict[str, Product] = {}  # by the name of its weight
        self.stage_of: dict[str, int] = {}  # the first stage that reads each parameter
        self._hardware = hardware
        self._nudging = replace(hardware, int8=hardware.int8 or hardware.int8_nudges)
        self.config = model.config
        self.causal = model.config.model_type in architectures.PACKED_DECODERS
        # The layer that gives a language model's logits. A classifier's is like any other.
        self.head: Product | None = None

        blocks, stages = architectures.blocks_of(model), architectures.stages_of(model)
        names = {parameter: name for name, parameter in model.named_parameters()}
        last_block = set(blocks[-1].modules())
        for path, module in list(model.named_modules()):
            own = {key: names[value] for key, value in module.named_parameters(recurse=False)}
            if not own or any(module.children()):  # BERT's head holds its last layer's bias too
                continue
            # An adapted layer has three products, which share its role.
            layer = re.sub(r"\.(base_layer|lora_[AB]\.\w+)$", "", path)
            stage, (parent, _, role) = stages[module], layer.rpartition(".")
            for name in own.values():
                self.stage_of[name] = min(stage, self.stage_of.get(name, stage))
            if module is model.get_output_embeddings():
                self.head = Product(own["weight"], own.get("bias"))
                module.forward = partial(self._head, self.head)
            elif isinstance(module, nn.Embedding):
                _replace_lookup(module, partial(self._lookup, own["weight"], stage))
            elif isinstance(module, nn.Linear | Conv1D):
                above = stage == len(blocks)
                product = Product(
                    own["weight"],
                    own.get("bias"),
                    transposed=isinstance(module, Conv1D),
                    activation=_take_activation(model, parent, role) if layer == path else IDENTITY,
                    stage=stage,
                    in_float32=".lora_" in path or (above and not self.causal),
                    reads_only=above
                    or (module in last_block and role not in architectures.KEY_VALUE_PRODUCTS),
                    joins_stream=not above
                    and architectures.is_output_product(layer)
                    and model.config.model_type not in architectures.NORMALISING_OUTPUTS,
                )
                self.product_of[product.weight] = product
                module.forward = partial(self._linear, product)  # type: ignore[method-assign]
            else:
                module.forward = partial(self._pointwise, module, module.forward, own, stage)
        self.depth = len(blocks)
        for stage, block in enumerate(blocks):
            block.forward = partial(self._block, stage, block.forward)
        if not self.causal:
            blocks[-1].register_forward_hook(self._keep_reads)

    def _keep_reads(self, block: nn.Module, args: object, hidden: Tensor) -> Tensor:
        """Each as a text of one token, since a classifier reads the first token of each text."""
        pack = self.cursor.current.pack
        return hidden[:, pack.reads[pack.counted]].flatten(0, 1)[:, None]

    def _block(self, stage: int, forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        current = self.cursor.current
        if stage in current.blocks:
            before, hidden = hidden, forward(hidden, *args, **kwargs)
            if current.recording:
                current.recording.see_block(stage, before, hidden)
        if stage + 1 != current.first_stage or current.trunk is None:
            return hidden
        if current.trunk.hidden is None:
            current.trunk.hidden = hidden
        return current.trunk.hidden.expand(current.copies, -1, -1).contiguous()

    def _lookup(self, name: str, stage: int, indices: Tensor) -> Tensor:
        """Only the rows in use are perturbed. Every copy looks up the same ones."""
        current = self.cursor.current
        return current.overlay.copies(name, indices[0]).expand(current.copies_at(stage), -1, -1)

    def _linear(self, product: Product, x: Tensor) -> Tensor:
        current = self.cursor.current
        by_copy = x.reshape(current.copies_at(product.stage), -1, x.shape[-1])
        reads = current.pack.reads
        if current.nudge and not current.nudge.applied and product.stage >= current.first_stage:
            y = self._up_to_nudge(product, by_copy, current.nudge)
        elif current.nudge:
            y = multiply(product, by_copy, current.overlay, self._nudging)
        elif current.recording:
            y = multiply(product, by_copy, current.overlay, self._hardware)
            current.recording.see_layer(product.weight, x, y)
        elif product.reads_only and len(reads) < by_copy.shape[1]:
            read = multiply(
                product, by_copy.index_select(1, reads), current.overlay, self._hardware
            )
            y = read.new_zeros(*by_copy.shape[:2], read.shape[-1]).index_copy_(1, reads, read)
        else:
            y = multiply(product, by_copy, current.overlay, self._hardware)
        return y.reshape(*x.shape[:-1], -1)

    def _up_to_nudge(self, product: Product, x: Tensor, nudge: Nudge) -> Tensor:
        overlay = self.cursor.current.overlay
        if product.weight != nudge.name:
            return multiply(product, x[:1], overlay, self._nudging).expand(len(x), -1, -1)
        nudge.applied = True
        y = multiply(replace(product, activation=IDENTITY), x[:1], overlay, self._nudging)
        return product.activation.apply(
            torch.addcmul(y, nudge.vectors[:, None], nudge.lengths[:, None])
        )

    def _head(self, head: Product, x: Tensor) -> Tensor:
        """Only the logits that the loss reads, in float32."""
        current = self.cursor.current
        x, answers = x.reshape(current.copies, -1, x.shape[-1]), current.pack.answers
        if current.nudge:
            current.nudge.last_hidden = x
            return x[..., :1]
        if answers is None:
            return multiply(head, x, current.overlay, Hardware(self._hardware.device))
        logits = x @ current.overlay.copies(head.weight, answers).mT
        return logits + current.overlay.copies(head.bias)[..., answers] if head.bias else logits

    def _pointwise(
        self, module: nn.Module, forward: Any, names: dict[str, str], stage: int, x: Tensor
    ) -> Tensor:
        """A norm, or any leaf that treats tokens alike: its own code on perturbed parameters."""
        current = self.cursor.current
        copies = current.copies_at(stage)
        values = {key: current.overlay.copies(name)[:, 0] for key, name in names.items()}
        if isinstance(module, nn.LayerNorm):
            y = nn.functional.layer_norm(x, module.normalized_shape, eps=module.eps)
            by_copy = y.view(copies, -1, y.shape[-1])
            torch.addcmul(values["bias"][:, None], by_copy, values["weight"][:, None], out=by_copy)
            return y
        # RMS norms differ in their details, but each broadcasts its weight over the last axis.
        stand_in = _WithWeight(module, values["weight"].view(-1, *[1] * (x.dim() - 2), x.shape[-1]))
        normed: Tensor = forward.__func__(stand_in, x)
        return normed


class _WithWeight:
    """A module as it would be with another weight.

    `functional_call` would swap the weight in the module itself, which the worker threads share.
    """

    def __init__(self, module: nn.Module, weight: Tensor) -> None:
        self._module, self.weight = module, weight

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _replace_lookup(module: nn.Embedding, lookup: Any) -> None:
    """Put `lookup` in the place of `nn.Embedding.forward`, below a subclass's offset or scale."""
    below = type("OverlayEmbedding", (nn.Embedding,), {"forward": lambda _, rows: lookup(rows)})
    kind = type(module)
    module.__class__ = below if kind is nn.Embedding else type(kind.__name__, (kind, below), {})


def _take_activation(model: PreTrainedModel, parent: str, role: str) -> Activation:
    """Move the activation that follows a product, if one does, into that product."""
    settings = ("activation_function", "hidden_activation", "hidden_act", "activation")
    name = next(filter(None, (getattr(model.config, each, None) for each in settings)), None)
    owner, sibling = model.get_submodule(parent), architectures.PRODUCT_AND_ACTIVATION.get(role, "")
    if not hasattr(owner, sibling) or name not in ACTIVATIONS:
        return IDENTITY
    setattr(owner, sibling, nn.Identity())
    return ACTIVATIONS[name]
