"""The options that fix a run's size and its randomness."""

from typing import Any, Literal

from zo_fed.config.section import Section, Values, option
from zo_fed.zo.addresses import choose

# As --iterations.
NO_LIMIT = 2**31 - 1


class RunOptions(Section):
    """Rounds and clients"""

    seed: int = option(
        365, "Fixes directions, sampling, the data split and batches.", ge=0, lt=2**64
    )
    iterations: int = option(
        2000,
        "Rounds to train; with a budget, no limit. 0 only scores. May be raised on resuming.",
        ge=0,
        le=NO_LIMIT,
    )
    num_clients: int = option(3, "Clients in the federation.", ge=1, le=10**6)
    num_sample_clients: int = option(
        2, "Clients sampled in each round.", ge=1, at_most="num_clients"
    )
    local_update_steps: int = option(1, "Steps that a client takes in a round.", ge=1, le=2**16)
    train_batch_size: int = option(32, "Examples in a client's step.", ge=1)
    batch_order: Literal["epochs"] | None = option(
        None,
        "With epochs, a client goes through all its examples before it repeats one. "
        "Default: each batch is drawn afresh.",
    )
    weighting: Literal["equal", "examples"] = option(
        "equal", "Weight a round's clients equally, or by their numbers of training examples."
    )
    label: str | None = option(
        None,
        "A name for this run in reports. Default: the options that set it apart.",
        max_length=200,
    )

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        most = 100 if given.get("secure_aggregation") else 2
        return {"num_sample_clients": min(most, given.get("num_clients", 3))}

    def sampled(self, round: int) -> list[int]:
        """The ids of a round's clients."""
        return choose(self.num_sample_clients, self.num_clients, self.seed, "clients", round)
