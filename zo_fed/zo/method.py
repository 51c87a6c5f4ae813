"""What a method decides. The rest of a round is the same for all."""

from collections.abc import Callable
from dataclasses import dataclass

from zo_fed.zo.estimators import Array


@dataclass(frozen=True)
class Method:
    # Client: from losses [examples] and slopes [directions, examples] to the scalars it sends.
    report: Callable[[Array, Array], Array]
    # How many those are, for a number of directions.
    report_size: Callable[[int], int]
    # Master: from reports [clients, scalars] and weights [clients] to a slope for each direction.
    # None if the reports are slopes, which any aggregator combines.
    aggregate: Callable[[Array, Array], Array] | None = None
    # The share of the learning rate that a round uses.
    schedule: Callable[[int], float] = lambda round: 1.0
    # Probe only the tokens that the loss reads, over one unperturbed pass of the rest.
    reads_only: bool = False
    # Unless told otherwise, train only the upper blocks' matrices that make no keys or values.
    upper_matrices: bool = False
    # Scale a direction in each tensor by the size of that tensor's base weights.
    relative: bool = False
    # Divide directions, entry by entry, by the root of a running mean of squared estimates.
    preconditioned: bool = False
