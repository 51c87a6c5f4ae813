"""What an objective is, and what it may ask of a model."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from zo_fed.engine.overlay import LayerProbes, Probes
from zo_fed.tasks.batches import Batch, Question
from zo_fed.zo.factors import Factors
from zo_fed.zo.terms import Array

# A label's number, or a text, for each probe and question.
Predictions = Sequence[Sequence[Any]]


class LanguageModel(Protocol):
    """Without probes, it answers for the weights themselves, as if they were one probe."""

    def outcomes(self, batch: Batch, probes: Probes | None) -> Array:
        """Each example's mean cross-entropy and likeliest answer: `[2, probes, examples]`."""

    def answer_logits(self, batch: Batch) -> Array:
        """Of the answers that the batch lists, as `[examples, answers]`."""

    def factors_at(self, batch: Batch, probes: LayerProbes, reads: Sequence[int]) -> Factors:
        """What factored probes measure at these of the batch's targets, each by itself."""

    def generate(self, batch: Batch, probes: Probes | None) -> list[list[str]]:
        """Greedy continuations: `[probes, examples]`."""


class Objective(Protocol):
    headline: str  # the one of its metrics by which rounds are compared

    def losses(self, batch: Batch, probes: Probes) -> Array:
        """What is trained on: `[probes, questions]`."""

    def factors(self, batch: Batch, probes: LayerProbes) -> Factors:
        """What factored probes measure of the cross-entropy."""

    def predictions(self, batch: Batch, probes: Probes | None) -> Predictions: ...

    def judge(self, batch: Batch) -> tuple[Array, Sequence[Any]]:
        """For the evaluator: each question's loss and prediction."""

    def metrics(
        self, questions: Sequence[Question], predictions: Sequence[Any]
    ) -> dict[str, float]: ...

    def differentiable(self, batch: Batch, losses: Tensor) -> Tensor:
        """The batch's mean loss, from each example's mean cross-entropy."""
