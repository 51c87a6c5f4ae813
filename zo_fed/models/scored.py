"""What a learner finds on validation examples."""

from typing import NamedTuple

from zo_fed.zo.terms import Array


class Scored(NamedTuple):
    losses: Array  # [examples]
    metrics: dict[str, float]
    # [2, examples]: the true and the predicted class, if the task has classes.
    classes: Array | None = None


def scored(figures: Array) -> Scored:
    """From rows of the losses and, for a classifier, the true and the predicted classes."""
    if len(figures) == 1:
        return Scored(figures[0], {})
    return Scored(figures[0], {"accuracy": (figures[1] == figures[2]).mean()}, figures[1:])
