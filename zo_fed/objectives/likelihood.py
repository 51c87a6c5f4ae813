"""Likelihood: the mean cross-entropy of a reference text's tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from zo_fed.engine.overlay import LayerProbes, Probes
from zo_fed.objectives.objective import LanguageModel, Predictions
from zo_fed.tasks.batches import Batch, Question
from zo_fed.tasks.task import TextTask
from zo_fed.zo.addresses import choose
from zo_fed.zo.factors import Factors
from zo_fed.zo.terms import Array

# Of a batch's tokens, factored probes measure no more, so that long answers do not slow a round.
MOST_PROBED_TOKENS = 256


class Likelihood:
    def __init__(self, task: TextTask, model: LanguageModel) -> None:
        self._task, self._model, self.headline = task, model, task.headline

    def losses(self, batch: Batch, probes: Probes | None) -> Array:
        losses: Array = self._model.outcomes(batch, probes)[0]
        return losses

    def factors(self, batch: Batch, probes: LayerProbes) -> Factors:
        count = sum(len(example.targets) for example in batch.examples)
        chosen = choose(MOST_PROBED_TOKENS, count, *probes.address)
        return self._model.factors_at(batch, probes, chosen)

    def predictions(self, batch: Batch, probes: Probes | None) -> Predictions:
        return self._model.generate(batch, probes)

    def judge(self, batch: Batch) -> tuple[Array, Sequence[Any]]:
        return self.losses(batch, None)[0], self.predictions(batch, None)[0]

    def metrics(
        self, questions: Sequence[Question], predictions: Sequence[Any]
    ) -> dict[str, float]:
        return self._task.metrics(questions, predictions)

    def differentiable(self, batch: Batch, losses: Tensor) -> Tensor:
        return losses.mean()
