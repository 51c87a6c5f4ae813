"""The options that switch the stages on."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from zo_fed.config.section import Clash, Section, Values, option
from zo_fed.errors import InputError
from zo_fed.stages.aggregators import fewest_reports
from zo_fed.zo.options import RunOptions

DELTA = 1e-5
# From a sum of two, either client could work out the other's report.
SMALLEST_COHORT = 3
# A message holds the keys of this many.
LARGEST_COHORT = 1000
_ROBUST = ("median", "trim", "krum")
_PRIVATE = ["--dp-epsilon"]


class AggregationOptions(RunOptions):
    """Secure and robust aggregation"""

    aggregation: str = option("mean", "How the master combines the clients' reports.")
    num_byz: int | None = option(
        None,
        "The number of faulty clients that a robust aggregation should withstand, and that "
        "--byz-type simulates. By default it is a quarter of a round's clients.",
        needs=["--aggregation", "--byz-type"],
        ge=0,
    )
    byz_type: Literal["gaussian", "sign", "trim", "krum"] | None = option(
        None, "Make the first --num-byz clients carry out this attack, to study robustness."
    )

    secure_aggregation: bool = option(
        False,
        "Mask the clients' reports, so that the master learns only their sum. A round then needs "
        "at least 3 clients, and by default samples all of them, up to 100.",
    )

    clashes: ClassVar[Sequence[Clash]] = (
        *(
            (f"--aggregation={name}", "--weighting", "a faulty client could claim any weight")
            for name in _ROBUST
        ),
        *(
            ("--secure-aggregation", other, "that needs each client's own report")
            for other in ("--aggregation", "--byz-type", "--compression=sign", "--aggregation-mode")
        ),
        ("--secure-aggregation", "--insecure", "clients know one another by their certificates"),
    )

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        if given.get("aggregation") in _ROBUST or "byz_type" in given:
            return {"num_byz": max(1, given["num_sample_clients"] // 4)}
        return {}

    def check(self) -> None:
        if (
            self.secure_aggregation
            and not SMALLEST_COHORT <= self.num_sample_clients <= LARGEST_COHORT
        ):
            raise InputError(
                f"--secure-aggregation needs {SMALLEST_COHORT} to {LARGEST_COHORT:,} clients in "
                "each round; see --num-clients and --num-sample-clients"
            )
        if self.num_sample_clients < self.fewest_reports:
            raise InputError(
                f"--aggregation={self.aggregation} with --num-byz={self.num_byz or 0} needs "
                f"--num-sample-clients={self.fewest_reports} or more"
            )
        if (self.num_byz or 0) >= self.num_clients:
            raise InputError(
                f"--num-byz={self.num_byz} should be less than --num-clients={self.num_clients}"
            )

    @property
    def fewest_reports(self) -> int:
        if self.secure_aggregation:
            return SMALLEST_COHORT
        return fewest_reports(self.aggregation, self.num_byz or 0)


class CompressionOptions(RunOptions):
    """Compression"""

    compression: Literal["none", "quantization", "sign"] = option(
        "none",
        "With quantization, scalars are sent and stored in a few bits, with unbiased rounding. "
        "With sign, clients send only signs and the master takes a vote.",
    )
    compression_bits: int | None = option(
        None,
        "The number of bits for each quantized scalar. The default is 8.",
        needs=["--compression"],
        ge=1,
        le=8,
    )

    clashes: ClassVar[Sequence[Clash]] = (
        ("--compression=sign", "--aggregation", "the vote is the aggregation"),
    )

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        kind = given.get("compression", "quantization" if "compression_bits" in given else "none")
        return {"compression": kind, "compression_bits": {"quantization": 8, "sign": 1}.get(kind)}

    def check(self) -> None:
        if self.compression == "sign" and self.compression_bits != 1:
            raise InputError("--compression=sign has one bit; leave out --compression-bits")


class PrivacyOptions(Section):
    """Differential privacy"""

    dp_epsilon: float | None = option(
        None,
        "Protect each training example with differential privacy at this epsilon. On a client, it "
        "is the most that the client will spend over all its runs.",
        gt=0,
    )
    dp_delta: float = option(
        DELTA, "The delta of the privacy guarantee.", needs=_PRIVATE, gt=0, lt=1
    )
    dp_clip: float = option(
        1.0,
        "Each example's slopes are clipped so that their root mean square is at most this.",
        needs=_PRIVATE,
        gt=0,
    )

    clashes: ClassVar[Sequence[Clash]] = (
        ("--dp-epsilon", "--batch-order", "a private batch is a secret random sample"),
        ("--dp-epsilon", "--weighting", "a client's number of examples is private"),
    )
