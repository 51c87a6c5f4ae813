"""A learner is a model with its task. There is one for text, one for images, one for any module."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import LayerProbes, Probes
from zo_fed.engine.weights import Weights
from zo_fed.models.images import ImageLearner
from zo_fed.models.language import LanguageLearner
from zo_fed.models.modules import ModuleLearner
from zo_fed.models.options import ModelOptions
from zo_fed.models.scored import Scored
from zo_fed.tasks.custom import task_of
from zo_fed.tasks.options import Kind
from zo_fed.tasks.task import ImageTask, ModuleTask
from zo_fed.zo.factors import Factors
from zo_fed.zo.terms import Array


class Learner(Protocol):
    """Its batches are of its task's kind."""

    pins: dict[str, str]
    weights: Weights
    headline: str
    kind: Kind
    labels: Sequence[str]  # the classes' names, where they have any

    @property
    def model(self) -> nn.Module: ...
    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None: ...
    def trainable(self, default: str = "") -> dict[str, Tensor]: ...
    def start_engine(self) -> str: ...
    def losses(self, batch: Any, probes: Probes) -> Array: ...
    def passes(self, batch: Any, probes: Probes) -> float: ...
    def factors(self, batch: Any, probes: LayerProbes) -> Factors: ...
    def score(self, batches: Iterable[Any]) -> Scored: ...
    def stock_loss(self, model: nn.Module, batch: Any) -> Tensor: ...
    def become_adapter(self) -> None: ...
    def finished(self, dtype: torch.dtype, merge: bool) -> Any: ...
    def save(self, folder: Path, dtype: torch.dtype, merge: bool) -> None: ...


def new_learner(
    options: ModelOptions, hardware: Hardware, private: bool, task: ModuleTask | None = None
) -> Learner:
    if isinstance(own := task or task_of(options), ModuleTask):
        return ModuleLearner(own, options, hardware, private)
    if isinstance(own, ImageTask):
        return ImageLearner(own, options, hardware, private)
    return LanguageLearner(own, options, hardware, private)
