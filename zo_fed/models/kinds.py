"""Which of Transformers' kinds of model a checkpoint is loaded as, and a classifier's head."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from zo_fed.engine.architectures import last_linear
from zo_fed.errors import InputError
from zo_fed.tasks.options import Kind
from zo_fed.tasks.templates import spelling
from zo_fed.zo.addresses import uniform

_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "classifier": "AutoModelForSequenceClassification",
    "image": "AutoModelForImageClassification",
}
CLASSIFIERS = ("classifier", "image")
# The standard deviation of a new head's weights, as Transformers draws them.
_HEAD_SIZE = 0.02


@dataclass(frozen=True)
class Head:
    """What a run wants at the top of its model. Only a classifier needs labels and a seed."""

    kind: str = "auto"
    labels: Sequence[str] = ()
    seed: int = 0


def auto_class(kind: str) -> Any:
    return getattr(transformers, _CLASSES[kind])


def kind_of(config: PreTrainedConfig, asked: str) -> Kind:
    """With "auto", what the checkpoint was saved as, or else what it was pretrained as."""
    saved_as = "".join(config.architectures or ())
    order: list[Any] = ["causal", "masked"]
    if asked != "auto":
        order = [asked]
    elif saved_as.endswith("ForSequenceClassification"):
        order = ["classifier"]
    elif config.is_encoder_decoder:
        order = ["encoder-decoder"]
    elif not (getattr(config, "is_decoder", False) or saved_as.endswith("ForCausalLM")):
        order.reverse()
    known = [kind for kind in _CLASSES if type(config) in auto_class(kind)._model_mapping]
    if kind := next((kind for kind in order if kind in known), None):
        return kind  # type: ignore[no-any-return]
    advice = f"; it has: {', '.join(known)}" if known else ""
    if known == ["image"]:
        advice = "; it reads images, as with --dataset=images"
    wanted = "language" if asked == "auto" else asked
    raise InputError(
        f'--large-model: the architecture "{config.model_type}" has no {wanted} model{advice}'
    )


def head_parameters(model: PreTrainedModel) -> set[str]:
    """Those above the pretrained body. A checkpoint for another purpose may lack them."""
    body = {tensor for name, tensor in model.base_model.named_parameters() if "pooler" not in name}
    return {name for name, tensor in model.named_parameters() if tensor not in body}


def fit_head(model: PreTrainedModel, head: Head, missing: Collection[str]) -> None:
    """Give it one logit for each label: the checkpoint's if it has them all, or else new ones."""
    (path, layer), config = last_linear(model), model.config
    rows = None if f"{path}.weight" in missing else _rows_for(head.labels, config.id2label or {})
    for name, tensor in list(layer.named_parameters()):
        values = (
            tensor.new_empty(len(head.labels), *tensor.shape[1:]) if rows is None else tensor[rows]
        )
        setattr(layer, name, nn.Parameter(values))
    own = [f"{path}.{name}" for name, _ in layer.named_parameters() if rows is None]
    for name in {*missing, *own}:
        tensor = model.get_parameter(name)
        values = torch.full(tensor.shape, float(name.endswith("weight")))  # a norm's, or a bias
        if tensor.dim() > 1:
            drawn = uniform(tensor.numel(), head.seed, "head", name)
            values = torch.from_numpy(drawn * np.float32(_HEAD_SIZE * math.sqrt(3))).view(
                tensor.shape
            )
        tensor.data = values
    layer.out_features = model.num_labels = len(head.labels)  # type: ignore[assignment]
    config.id2label, config.problem_type = (
        dict(enumerate(head.labels)),
        "single_label_classification",
    )
    config.label2id = {label: number for number, label in enumerate(head.labels)}


def _rows_for(labels: Sequence[str], names: dict[Any, str]) -> list[int] | None:
    known = {spelling(name): int(number) for number, name in names.items()}
    if len(labels) == len(names):  # either side may only have numbers
        if all(name.startswith("label_") for name in known) and not all(map(str.isdigit, labels)):
            return list(range(len(labels)))
        known = {str(number): number for number in range(len(labels))} | known
    rows = [known.get(spelling(label)) for label in labels]
    return None if None in rows else [row or 0 for row in rows]
