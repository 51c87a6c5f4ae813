"""Pool clients' scores, and read a confusion matrix."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from zo_fed.errors import printable
from zo_fed.protocol import Score
from zo_fed.tasks.templates import MOST_LABELS

# The tasks' metrics of classification that are no mean over examples, and so cannot be averaged.
NOT_MEANS = ("macro_f1", "f1", "f1a", "exact_match")


def pooled(scores: Sequence[Score]) -> Score:
    """What one evaluator would have found on all their examples."""
    scores = [score for score in scores if score.examples]
    if not scores:
        return Score()
    first, counts = scores[0], [score.examples for score in scores]
    total = Score(
        loss=fmean([score.loss for score in scores], counts),
        examples=min(sum(counts), 2**32 - 1),
        cut=min(sum(score.cut for score in scores), 2**32 - 1),
        labels=first.labels,
    )
    for name in first.metrics:
        if all(name in score.metrics for score in scores):
            total.metrics[name] = fmean([score.metrics[name] for score in scores], counts)
    if cells := sum((Counter(dict(score.confusion)) for score in scores), Counter[int]()):
        total.confusion.update({cell: min(count, 2**32 - 1) for cell, count in cells.items()})
        exact = f1_scores(total)
        for name in {*NOT_MEANS} & {*total.metrics}:
            del total.metrics[name]
            if name in exact:
                total.metrics[name] = exact[name]
    total.headline = first.headline if first.headline in total.metrics else ""
    return total


def f1_scores(score: Score) -> dict[str, float]:
    """The mean over the classes that occur, and the second class's under its usual names."""
    matrix = _matrix(score)
    both = matrix.sum(axis=0) + matrix.sum(axis=1)
    each = 2 * matrix.diagonal() / both.clip(min=1)
    return {"macro_f1": each[both > 0].mean(), "f1": each[1], "f1a": each[1]}


def by_class(score: Score) -> dict[str, Any]:
    """As summary.json has it. A row of `confusion` is a true class, and a column a prediction."""
    if not score.confusion:
        return {}
    matrix, names = _matrix(score), [printable(name) for name in score.labels]
    right, examples, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
    classes = [
        {
            "label": names[n] if n < len(names) else str(n),
            "precision": right[n] / predicted[n] if predicted[n] else None,
            "recall": right[n] / examples[n] if examples[n] else None,
            "examples": int(examples[n]),
        }
        for n in range(len(matrix))
    ]
    return {"classes": classes, "confusion": matrix.tolist()}


def _matrix(score: Score) -> Any:
    true, predicted = np.divmod(list(score.confusion), MOST_LABELS)
    size = max(2, len(score.labels), true.max() + 1, predicted.max() + 1)
    matrix = np.zeros((size, size), np.int64)
    matrix[true, predicted] = list(score.confusion.values())
    return matrix
