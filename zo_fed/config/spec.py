"""A run's shared options, in their three forms: as given, as resolved, and as replay needs them."""

from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import Field
from pydantic.fields import FieldInfo

from zo_fed.config.local import LOCAL_SECTIONS, Local
from zo_fed.config.rules import check_combination, unmet_need
from zo_fed.config.section import Section, Values, flag
from zo_fed.errors import InputError
from zo_fed.master.options import AsyncOptions
from zo_fed.methods.method import Method, WeightMethod
from zo_fed.methods.options import TrainingOptions, rounds_for_budgets
from zo_fed.methods.table import DEFAULT_METHOD, METHODS, MethodChoice
from zo_fed.models.options import ModelOptions
from zo_fed.stages.options import (
    LARGEST_COHORT,
    AggregationOptions,
    CompressionOptions,
    PrivacyOptions,
)
from zo_fed.tasks.options import DataOptions, EvaluationOptions, TaskOptions
from zo_fed.zo.options import NO_LIMIT, RunOptions

SHARED_SECTIONS = (
    *(TaskOptions, RunOptions, ModelOptions, EvaluationOptions, DataOptions),
    *(MethodChoice, TrainingOptions, AggregationOptions, CompressionOptions, AsyncOptions),
    PrivacyOptions,
)


@dataclass(frozen=True)
class Given:
    """The shared options that a user set, each valid by itself. The others are still open."""

    values: Values = field(default_factory=dict)
    # Those that a file lists at their defaults. A run that has no use for them is no mistake.
    idle: frozenset[str] = frozenset()

    def resolve(self, *, separate: bool = False) -> "Spec":
        """The spec of a new run. `separate` is for a master whose clients are started by hand."""
        given, method = dict(self.values), self.values.get("method", DEFAULT_METHOD)
        values = {"data_mode": DataOptions.default_mode(given, separate)} | given
        values = METHODS[method].defaults_for(given) | rounds_for_budgets(given) | values
        for section in SHARED_SECTIONS:
            values = section.defaults_for(values) | values
        fields = fields_of(method)
        spec = Spec.of({name: values[name] for name in values if name in fields})
        used = spec.values()
        for name in sorted(given.keys() - used.keys() - self.idle):
            if name in fields:
                need = unmet_need(name, used, fields)
                raise InputError(f"{flag(name)} would have no effect without {need}")
            owners = ", ".join(m for m in METHODS if name in METHODS[m].Options.model_fields)
            raise InputError(
                f"{flag(name)} would have no effect with --method={method}; it is for {owners}"
            )
        return spec

    def conflict(self, run: Values, *, free: tuple[str, ...] = ()) -> str | None:
        """Name the first option that contradicts a run's.

        The model's location never does: the run's pins say whether it is the same model.
        """
        for name, value in self.values.items():
            skipped = name in (*free, "large_model") or (name in self.idle and name not in run)
            if not skipped and value != run.get(name):
                theirs = "not set" if run.get(name) is None else run[name]
                return f"{flag(name)} is {value} here, but {theirs} in the run"
        return None


class ReplaySpec(ModelOptions, EvaluationOptions):
    """What it takes to load and to score a run's model. The entries say all the rest."""

    @classmethod
    def of(cls, values: Values) -> Self:
        return cls(**{name: values[name] for name in values if name in cls.model_fields})


class Spec(
    ReplaySpec,
    DataOptions,
    MethodChoice,
    TrainingOptions,
    AggregationOptions,
    CompressionOptions,
    AsyncOptions,
    PrivacyOptions,
):
    """Every shared option of a run. Each package sees only its section of them."""

    method_options: Section = Field(exclude=True)

    @classmethod
    def of(cls, values: Values) -> Self:
        """From complete options, such as a ledger's or a master's."""
        shared = {name: values[name] for name in values if name in cls.model_fields}
        own = {name: values[name] for name in values if name not in shared}
        method = METHODS[str(values.get("method", DEFAULT_METHOD))]
        spec = cls.model_validate(shared | {"method_options": method.Options(**own)})
        check_options(spec.values())
        for section in SHARED_SECTIONS:
            section.check(spec)
        spec.method_options.check()
        spec.new_method().check()
        if spec.dp_epsilon and spec.lr is None:
            raise InputError("--dp-epsilon needs --lr: calibrating would read the data unprotected")
        if spec.dp_epsilon and spec.iterations == NO_LIMIT:
            raise InputError(
                "--dp-epsilon needs --iterations: its noise is set for that many rounds"
            )
        everyone = spec.eval_on == "clients" or spec.lacks_labels
        if spec.secure_aggregation and everyone and spec.num_clients > LARGEST_COHORT:
            raise InputError(
                f"--secure-aggregation sums over at most {LARGEST_COHORT:,} clients, and "
                "--eval-on=clients or --answers=auto would ask all of them"
            )
        return spec

    @property
    def may_grow(self) -> bool:
        """Whether --num-clients may rise. Shares, noise and replayed baselines would all change."""
        sends_weights = issubclass(METHODS[self.method], WeightMethod)
        return self.data_mode == "own" and not (self.dp_epsilon or sends_weights)

    def grown(self, clients: int) -> dict[str, int]:
        """The options that change if the run grows to that many clients.

        A secure run that samples all its clients goes on doing so. Sums over changing cohorts
        would give away what is constant in a client's reports, such as its number of examples.
        """
        if not self.may_grow:
            return {}
        takes_all = self.secure_aggregation and self.num_sample_clients == self.num_clients
        sampled = {"num_sample_clients": min(clients, LARGEST_COHORT)} if takes_all else {}
        return {"num_clients": clients} | sampled

    def outgrown(self, given: Given) -> tuple[str, ...]:
        """The given options that are no higher than the run's, and may be those it began with."""
        now = self.grown(self.num_clients)
        return tuple(name for name in now if given.values.get(name, 0) <= now[name])

    def new_method(self) -> Method:
        return METHODS[self.method](self.method_options, self)

    def values(self) -> dict[str, Any]:
        """As JSON values, without those that have no effect in this run."""
        values = self.model_dump(mode="json") | self.method_options.model_dump(mode="json")
        fields = fields_of(self.method)
        used = (name for name in fields if name in values and not unmet_need(name, values, fields))
        return {name: values[name] for name in used}

    def conflict_with_participant(self, given: Given) -> str | None:
        """A participant's own privacy budget need only be large enough, which it checks itself."""
        free: tuple[str, ...] = ("dp_epsilon", "dp_delta") if "dp_epsilon" in given.values else ()
        if not self.fingerprint:
            free += ("fingerprint",)
        return given.conflict(self.values(), free=free + self.outgrown(given))

    def check_with(self, local: Local) -> None:
        check_options(self.values() | local.model_dump())


def fields_of(method: str) -> dict[str, FieldInfo]:
    """The options of a run of that method, the local ones too."""
    sections = (*SHARED_SECTIONS, METHODS[method].Options, Local)
    return {name: field for section in sections for name, field in section.model_fields.items()}


def check_options(values: Values) -> None:
    """Refuse those that clash. They may be only some of a run's."""
    method = METHODS[name := values.get("method", DEFAULT_METHOD)]
    sections = (*SHARED_SECTIONS, *LOCAL_SECTIONS, *method.Options.__mro__)
    clashes = [("--method=" + name, *pair) for pair in method.incompatible.items()]
    clashes += [clash for section in sections for clash in getattr(section, "clashes", ())]
    check_combination(values, fields_of(name), clashes)
