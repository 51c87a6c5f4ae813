"""A round's reports as a method sees them, and the stage that makes one report of many."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from zo_fed.errors import InputError, RunError
from zo_fed.stages.aggregators import AGGREGATORS
from zo_fed.stages.attacks import ATTACKS
from zo_fed.stages.compression import vote
from zo_fed.stages.options import AggregationOptions
from zo_fed.zo.addresses import generator
from zo_fed.zo.terms import Array


@dataclass
class Reports:
    """Iterating gives each client's id, its report's rows and its share of the round."""

    client_ids: Sequence[int]  # in rising order
    rows: Sequence[Sequence[Array]]
    weights: Array
    round: int
    options: AggregationOptions
    votes: bool = False
    aggregated: bool = False

    @property
    def shares(self) -> Array:
        """The clients' weights, as they sum to 1."""
        return self.weights / float(self.weights.sum())

    def __iter__(self) -> Iterator[tuple[int, Sequence[Array], float]]:
        if self.options.secure_aggregation:
            raise InputError("this method reads single reports, which --secure-aggregation hides")
        return zip(self.client_ids, self.rows, self.shares.tolist(), strict=True)

    def aggregate(self) -> list[Array]:
        """One report in place of all: their mean, or what --aggregation asks for."""
        options, faulty, self.aggregated = self.options, self.options.num_byz or 0, True
        scalars = np.array([np.concatenate(rows) for rows in self.rows])
        if options.byz_type and (present := bisect_left(self.client_ids, faulty)):
            rng = generator(options.seed, "faults", self.round)
            scalars[:present] = ATTACKS[options.byz_type](scalars, present, rng)
        if self.votes:
            combined = vote(scalars, self.weights, options.seed, "ties", self.round)
        else:
            combined = np.asarray(AGGREGATORS[options.aggregation](scalars, self.weights, faulty))
        if combined.shape != scalars.shape[1:] or not np.isfinite(combined).all():
            raise RunError(
                f"--aggregation={options.aggregation} did not give one finite value for each slope"
            )
        return np.split(combined, np.cumsum([len(row) for row in self.rows[0][:-1]], dtype=int))

    @property
    def bypassed(self) -> bool:
        """Whether the run asks for more than a mean, and the method has not called `aggregate`."""
        options = self.options
        asked = self.votes or options.byz_type or options.aggregation != "mean"
        asked = asked or options.secure_aggregation
        return bool(asked) and not self.aggregated
