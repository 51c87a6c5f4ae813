"""The options that say when a round ends, and how long the master waits."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from zo_fed.config.section import Clash, Section, Values, option
from zo_fed.zo.options import RunOptions

_ASYNC = "--aggregation-mode=async"


class AsyncOptions(RunOptions):
    """Asynchronous rounds"""

    aggregation_mode: Literal["sync", "async"] = option(
        "sync", "Whether a round waits for all its clients, or takes late replies in a later one."
    )
    commit_replies: int | None = option(
        None,
        "Replies with which an async round ends. Default: half of those sampled.",
        needs=[_ASYNC],
        at_most="num_sample_clients",
        ge=1,
    )
    max_staleness: int = option(
        16, "Rounds by which an async reply may be late.", needs=[_ASYNC], ge=0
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
        "The fewest clients with which training goes on, and a round ends. It is never fewer than "
        "the aggregation needs. Default: --num-sample-clients; with --round-timeout, 1.",
        at_most="num_clients",
        ge=1,
    )
    round_timeout: float | None = option(
        None,
        "Seconds after which a round ends without the clients that have not answered. "
        "Default: it waits for every client that is alive.",
        gt=0,
    )
    join_wait: float = option(
        20,
        "Seconds that a master waits for absent clients when it could do without them: before "
        "its first round, and after its last.",
        ge=0,
    )
    eval_wait: float = option(
        60, "Seconds that a master waits for an absent evaluator after the last round.", ge=0
    )
    max_restarts: int = option(3, "How often `run` starts each crashed process again.", ge=0)
