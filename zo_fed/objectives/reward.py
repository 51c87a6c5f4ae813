"""Reward: 1 minus a score of what the model answers, which need not have a gradient."""

import json
import math
from collections.abc import Sequence
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from zo_fed.engine.overlay import Probes
from zo_fed.errors import InputError
from zo_fed.objectives.objective import Objective
from zo_fed.objectives.options import RewardFunction
from zo_fed.tasks.batches import Batch, Question
from zo_fed.zo.terms import Array


class Metric:
    """The reward is the first of the task's own scores. The evaluator's loss stays as it is."""

    def __init__(self, usual: Objective) -> None:
        self.headline, self.differentiable = usual.headline, usual.differentiable
        self._usual, self.predictions, self.factors = usual, usual.predictions, usual.factors

    def reward(self, question: Question, prediction: Any) -> float:
        return next(iter(self._usual.metrics([question], [prediction]).values()))

    def losses(self, batch: Batch, probes: Probes) -> Array:
        by_probe = self.predictions(batch, probes)
        rewards = [list(map(self.reward, batch.questions, own)) for own in by_probe]
        return np.subtract(1, rewards)

    def judge(self, batch: Batch) -> tuple[Array, Sequence[Any]]:
        return self._usual.judge(batch)

    def metrics(
        self, questions: Sequence[Question], predictions: Sequence[Any]
    ) -> dict[str, float]:
        return self._usual.metrics(questions, predictions)


class UserReward(Metric):
    """A function of the row and the text. Where the model chooses a label, that is the text."""

    def __init__(self, usual: Objective, function: RewardFunction, labels: Sequence[str]) -> None:
        super().__init__(usual)
        self._function, self._labels, self.headline = function, labels, "reward"

    def reward(self, question: Question, prediction: Any) -> float:
        text = self._labels[prediction] if self._labels else prediction
        reward = self._function(json.loads(question.row), text)
        if not (isinstance(reward, Real | np.bool_) and math.isfinite(reward)):
            raise InputError(f"--objective gave {reward!r} for {text!r}, not a finite number")
        return float(reward)

    def judge(self, batch: Batch) -> tuple[Array, Sequence[Any]]:
        """What it passes on to `metrics` is the rewards themselves."""
        [predictions] = self.predictions(batch, None)
        rewards = list(map(self.reward, batch.questions, predictions))
        return 1 - np.array(rewards), rewards

    def metrics(
        self, questions: Sequence[Question], predictions: Sequence[Any]
    ) -> dict[str, float]:
        return {"reward": fmean(predictions)}
