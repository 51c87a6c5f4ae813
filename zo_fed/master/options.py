"""The options that say when a round ends, and how long the master waits."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from zo_fed.config.section import Clash, Section, Values, option
from zo_fed.zo.options import RunOptions

_ASYNC = "--aggregation-mode=async"


class AsyncOptions(RunOptions):
    """Asynchronous rounds"""

    aggregation_mode: Literal["sync", "async"] = option(
        "sync",
        "With sync, a round waits for all its clients. With async, it ends early, and late "
        "replies count in a later round.",
    )
    commit_replies: int | None = option(
        None,
        "An asynchronous round ends once this many replies are in. By default that is half of the "
        "sampled clients.",
        needs=[_ASYNC],
        at_most="num_sample_clients",
        ge=1,
    )
    max_staleness: int = option(
        16, "A reply that is more than this many rounds late is dropped.", needs=[_ASYNC], ge=0
    )

    clashes: ClassVar[Sequence[Clash]] = (
        *(
            (_ASYNC, other, "late replies share no directions to compare")
            for other in ("--aggregation", "--compression=sign", "--byz-type")
        ),
        (_ASYNC, "--eval-on=clients", "all clients would have to stop at one round to score it"),
    )

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        return {"commit_replies": -(-given["num_sample_clients"] // 2)}


class WaitingOptions(Section):
    """Waiting for participants"""

    min_clients: int | None = option(
        None,
        "Training pauses while fewer clients than this are connected, and a round needs this many "
        "replies. It is raised to what the aggregation needs. The default is "
        "--num-sample-clients, or 1 with --round-timeout.",
        at_most="num_clients",
        ge=1,
    )
    round_timeout: float | None = option(
        None,
        "End a round after this many seconds, without the clients that have not answered. By "
        "default a round waits for every client that is alive.",
        gt=0,
    )
    join_wait: float = option(
        20,
        "How many seconds the master waits for missing clients that it could do without. It does "
        "so before its first round, and again at the end so that they learn that the run is over.",
        ge=0,
    )
    eval_wait: float = option(
        60, "How many seconds the master waits for a missing evaluator after the last round.", ge=0
    )
    max_restarts: int = option(
        3, "How many times `zo-fed run` restarts each process that crashes.", ge=0
    )
