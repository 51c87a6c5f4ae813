"""Choice: the cross-entropy over a task's answers, each scored by all of its tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zo_fed.engine.overlay import LayerProbes, Probes
from zo_fed.objectives.likelihood import Likelihood
from zo_fed.objectives.objective import Predictions
from zo_fed.tasks.batches import Batch
from zo_fed.zo.factors import Factors
from zo_fed.zo.terms import Array


class Choice(Likelihood):
    """Where the batch lists the answers, an example's own cross-entropy is over them."""

    def losses(self, batch: Batch, probes: Probes | None) -> Array:
        return self._choose(batch, probes)[0]

    def factors(self, batch: Batch, probes: LayerProbes) -> Factors:
        lengths = [len(example.targets) for example in batch.examples]
        factors = self._model.factors_at(batch, probes, range(sum(lengths)))
        return factors if batch.answers else _of_questions(batch, factors, lengths)

    def predictions(self, batch: Batch, probes: Probes | None) -> Predictions:
        return self._choose(batch, probes)[1]

    def judge(self, batch: Batch) -> tuple[Array, Sequence[Any]]:
        [losses], [labels] = self._choose(batch, None)
        return losses, labels

    def probabilities(self, batch: Batch) -> Array:
        """`[questions, answers]`"""
        if batch.answers:
            scores = torch.from_numpy(self._model.answer_logits(batch))
        else:
            scores = _likelihoods(batch, torch.from_numpy(self._model.outcomes(batch, None)[0, 0]))
        return scores.softmax(-1).numpy()

    def differentiable(self, batch: Batch, losses: Tensor) -> Tensor:
        return (losses if batch.answers else _among_answers(batch, losses)[0]).mean()

    def _choose(self, batch: Batch, probes: Probes | None) -> tuple[Array, Predictions]:
        losses, labels = self._model.outcomes(batch, probes)
        if not batch.answers:
            losses, labels = map(Tensor.numpy, _among_answers(batch, torch.from_numpy(losses)))
        return losses, labels.astype(np.intp).tolist()


def _likelihoods(batch: Batch, losses: Tensor) -> Tensor:
    """From mean losses `[..., questions * answers]` to `[..., questions, answers]`."""
    scores = -losses * losses.new_tensor([len(example.targets) for example in batch.examples])
    return scores.reshape(*losses.shape[:-1], len(batch), -1)


def _among_answers(batch: Batch, losses: Tensor) -> tuple[Tensor, Tensor]:
    """From `[..., questions * answers]` to the questions' losses and likeliest labels."""
    scores = _likelihoods(batch, losses)
    own = scores[..., range(len(batch)), [question.label for question in batch.questions]]
    return scores.logsumexp(-1) - own, scores.argmax(-1)


def _of_questions(batch: Batch, tokens: Factors, lengths: list[int]) -> Factors:
    """From the margins of all answers' tokens to those of the questions, by the chain rule."""
    losses = np.logaddexp(0, tokens.margins)
    scores = -np.add.reduceat(losses, np.cumsum([0, *lengths[:-1]])).reshape(len(batch), -1)
    right = np.arange(scores.shape[1]) == np.array([[q.label] for q in batch.questions])
    of_others = np.logaddexp.reduce(np.where(right, -np.inf, scores), axis=1, keepdims=True)
    by_score = np.where(right, -1, np.exp(np.minimum(scores - of_others, 0)))
    by_token = np.repeat(by_score.ravel(), lengths) * np.expm1(-losses)
    return replace(
        tokens,
        layers=[replace(own, slopes=own.slopes * by_token[:, None]) for own in tokens.layers],
        margins=of_others[:, 0] - scores[right],
        reads=np.reshape(lengths, scores.shape).sum(axis=1),
    )
