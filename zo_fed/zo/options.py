"""The options that fix a run's size and its randomness."""

from typing import Any, Literal

from zo_fed.config.section import Section, Values, option
from zo_fed.zo.addresses import choose

# As --iterations.
NO_LIMIT = 2**31 - 1


class RunOptions(Section):
    """Rounds and clients"""

    seed: int = option(
        365,
        "The seed of all randomness: directions, client sampling, the data split and batches.",
        ge=0,
        lt=2**64,
    )
    iterations: int = option(
        2000,
        "The number of rounds to train. With 0, the model is only scored. You can raise it when "
        "you resume a run. If you give a budget instead, there is no limit on rounds.",
        ge=0,
        le=NO_LIMIT,
    )
    num_clients: int = option(3, "The number of clients in the federation.", ge=1, le=10**6)
    num_sample_clients: int = option(
        2, "The number of clients that take part in each round.", ge=1, at_most="num_clients"
    )
    local_update_steps: int = option(
        1, "The number of steps that a client takes in one round.", ge=1, le=2**16
    )
    train_batch_size: int = option(
        32, "The number of examples that a client uses for one step.", ge=1
    )
    batch_order: Literal["epochs"] | None = option(
        None,
        "With epochs, a client goes through all its examples before it repeats one. Otherwise "
        "each batch is a new random sample.",
    )
    weighting: Literal["equal", "examples"] = option(
        "equal",
        "Whether a round's clients count equally, or in proportion to their numbers of training "
        "examples.",
    )
    label: str | None = option(
        None,
        "A name for this run in reports. By default a run is named by the options that set it "
        "apart.",
        max_length=200,
    )

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        most = 100 if given.get("secure_aggregation") else 2
        return {"num_sample_clients": min(most, given.get("num_clients", 3))}

    def sampled(self, round: int) -> list[int]:
        """The ids of a round's clients."""
        return choose(self.num_sample_clients, self.num_clients, self.seed, "clients", round)
