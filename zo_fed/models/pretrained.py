"""A Transformers model in training: its loading, pins and adapters, and its export."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zo_fed.engine.architectures import last_linear
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import LayerProbes
from zo_fed.engine.weights import Weights
from zo_fed.errors import InputError
from zo_fed.models import lora, trainable
from zo_fed.models.adapter import as_adapter
from zo_fed.models.kinds import CLASSIFIERS, Head, kind_of
from zo_fed.models.loading import load_image_processor, load_model, load_tokenizer
from zo_fed.models.options import ModelOptions
from zo_fed.models.pins import pins, short_digest
from zo_fed.models.prefix import add_prefix
from zo_fed.zo.factors import Factors

# About how far a confident classifier's logits lie apart. On TREC, 4 learns nearly as well.
_LOGITS_SIZE = 16.0


class Pretrained:
    def __init__(self, options: ModelOptions, hardware: Hardware, labels: Sequence[str]) -> None:
        self._options, self._head = options, Head(options.model_kind, labels, options.seed)
        self.labels = labels
        self.model: Any = load_model(options.large_model, hardware, self._head)
        self.kind = kind_of(self.model.config, options.model_kind)
        self.preprocessor: Any
        if self.kind == "image":
            self.preprocessor = load_image_processor(options.large_model)
            self.pins = pins(self.model, None, self.preprocessor)
        else:
            self.preprocessor = load_tokenizer(options.large_model)
            self.pins = pins(self.model, self.preprocessor)
        self._base_had_adapter = lora.has_adapter(self.model)
        # Release 0.1 trained such a model unmerged, so its directions follow other names. Its runs
        # are known by their fingerprint, and a run on the merged model gets another.
        if self._base_had_adapter and options.fingerprint != self.pins["weights"]:
            lora.merge_adapters(self.model.float())
            self.pins["weights"] = short_digest(f"merged {self.pins['weights']}")
        self._adapted = lora.adapt(self.model, options, self.kind) if options.lora else None
        if options.prefix_tokens:
            if self._base_had_adapter:
                raise InputError("--prefix-tokens needs whole weights; merge the model's adapter")
            self.model = self._adapted = add_prefix(self.model, options, self.kind)
        self.weights = Weights(self.model, hardware)

    def trainable(self, default: str = "") -> dict[str, Tensor]:
        return trainable.of_pretrained(self.model, self._options, self.kind, default)

    def with_logits_size(self, factors: Factors, probes: LayerProbes) -> Factors:
        """A step is limited to a share of its layer's outputs. A new head's are still near 0, so a
        classifier's last layer is given the size that trained logits have."""
        last = f"{last_linear(self.model)[0]}.weight" if self.kind in CLASSIFIERS else None
        layers = [
            replace(own, sizes=np.full_like(own.sizes, _LOGITS_SIZE)) if layer.name == last else own
            for layer, own in zip(probes.layers, factors.layers, strict=True)
        ]
        return replace(factors, layers=layers)

    def become_adapter(self) -> None:
        """For `finished`: put the base model back, with an adapter that makes up the difference."""
        if self._base_had_adapter:
            raise InputError("--adapter: it would replace the one that the base model already has")
        if self.kind in CLASSIFIERS:
            raise InputError("--adapter: a classifier's head and labels need a whole model")
        if not self._adapted:
            self.model = load_model(self._options.large_model, head=self._head)
            self._adapted = as_adapter(self.model, self.weights.exact, self.kind)

    def finished(self, dtype: torch.dtype, merge: bool) -> Any:
        """The model for use outside: a PEFT model if it has an adapter, unless that is merged."""
        # A new adapter would replace the base's own when it is loaded, and would lack a new head.
        if self._base_had_adapter or self.kind in CLASSIFIERS:
            return lora.merge_adapters(self.model).to(dtype)
        if merge and self._options.prefix_tokens:
            raise InputError("--merge: a prefix cannot be merged into the weights; leave it out")
        model: Any = self._adapted or self.model
        return (model.merge_and_unload() if self._adapted and merge else model).to(dtype)

    def save(self, folder: Path, dtype: torch.dtype, merge: bool) -> None:
        model = self.finished(dtype, merge)
        # Otherwise PEFT asks the Hub whether the vocabulary has grown.
        options = {"save_embedding_layers": False} if model is self._adapted else {}
        model.save_pretrained(str(folder), **options)
        self.preprocessor.save_pretrained(folder)
