"""How shared options depend on one another: the defaults that follow, and what cannot combine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from zo_fed.config.names import CHOICES, FIRST_ORDER, IMAGE_TASKS, flag, suggestion
from zo_fed.errors import InputError

if TYPE_CHECKING:
    from zo_fed.config.options import Spec

# A reply carries one float32 per step and direction, and must fit well within a gRPC message.
MAX_SLOPES = 65_536
# A step holds each example's slope along each direction, several times over, in float64.
MAX_LOSSES = 2**24
DELTA = 1e-5

# 150 directions are as many as fit 2 KB a round. Probes are relative to the weights' size there.
_FAST_DEFAULTS = {"num_pert": 150, "perturbation": "lowrank", "mu": 0.1, "lr": 0.6}
_FOR_TEXT = ("prompt", "answers", "label_column", "split_column", "lora")

# Each piece: the option that switches it on, and with which values.
_PIECES: dict[str, tuple[str, Callable[[Any], object]]] = {
    "fast": ("method", lambda value: value == "fast"),
    "hiso": ("method", lambda value: value == "hiso"),
    "first order": ("method", lambda value: value in FIRST_ORDER),
    "adam": ("optimizer", lambda value: value == "adam"),
    "momentum": ("momentum", bool),
    "local steps": ("local_update_steps", lambda value: value > 1),
    "growth": ("final_num_pert", bool),
    "low rank": ("perturbation", lambda value: value == "lowrank"),
    "lora": ("lora", bool),
    "metric": ("objective", lambda value: value == "metric"),
    "own data": ("data_mode", lambda value: value == "own"),
    "by label": ("iid", lambda value: not value),
    "by column": ("split_column", bool),
    "weights": ("weighting", lambda value: value == "examples"),
    "aggregator": ("aggregation", lambda value: value != "mean"),
    "robust": ("aggregation", lambda value: value in ("median", "trim", "krum")),
    "faulty": ("byz_type", bool),
    "compression": ("compression", lambda value: value != "none"),
    "vote": ("compression", lambda value: value == "sign"),
    "async": ("aggregation_mode", lambda value: value == "async"),
    "privacy": ("dp_epsilon", bool),
}
_OF_SLOPES = ("aggregator", "faulty", "compression", "async", "privacy", "adam")
_CLASHES: list[tuple[str, tuple[str, ...], str]] = [
    ("fast", ("lora",), "fast has low-rank directions of its own"),
    ("fast", ("metric",), "a metric has no curvature"),
    ("fast", _OF_SLOPES, "fast's clients send parts of one joint solution, not slopes"),
    ("first order", (*_OF_SLOPES, "growth"), "a first-order client sends weights, not slopes"),
    ("first order", ("metric",), "a metric has no gradient"),
    ("hiso", ("adam",), "each divides by a running mean of squares"),
    ("hiso", ("low rank",), "dividing a direction entry by entry undoes its low rank"),
    ("hiso", ("async",), "a late reply's directions were divided by an earlier mean"),
    ("adam", ("momentum",), "Adam's momentum is --beta1"),
    ("adam", ("local steps",), "local steps would need scratch copies of Adam's two moments"),
    ("async", ("aggregator", "vote", "faulty"), "late replies share no directions to compare"),
    ("vote", ("aggregator",), "the vote is the aggregation"),
    ("robust", ("weights",), "a faulty client could claim any weight"),
    ("privacy", ("weights",), "a client's number of examples is private"),
    ("own data", ("by label", "by column"), "clients that hold their own data split none"),
    ("by label", ("by column",), "each is a way to split the data"),
]
# Options that mean something only with a piece. Ignoring one would give another experiment.
_DETAILS = [
    ("by label", "--no-iid", ["dirichlet_alpha"]),
    ("lora", "--lora", ["lora_r", "lora_alpha", "lora_targets"]),
    ("compression", "--compression", ["compression_bits"]),
    ("async", "--aggregation-mode=async", ["commit_replies", "max_staleness"]),
    ("privacy", "--dp-epsilon", ["dp_delta", "dp_clip"]),
]


def dependent_defaults(spec: Spec, separate: bool) -> dict[str, Any]:
    given, images = spec.given(), spec.dataset in IMAGE_TASKS
    splits = "dirichlet_alpha" in given or spec.split_column or not spec.iid
    sampled = min(spec.num_sample_clients, spec.num_clients)
    defaults: dict[str, Any] = {
        "num_sample_clients": sampled,
        # The published set-up cuts SST-2's prompts short.
        "max_length": 31 if spec.dataset in ("sst2", "demo") else None,
        "data_mode": "own" if separate and spec.dataset == "custom" and not splits else "common",
        "iid": "dirichlet_alpha" not in given,
        "lora": any(name.startswith("lora_") for name in given),
        "compression": "quantization" if spec.compression_bits else "none",
    }
    if images and spec.method in ("rge", "hiso"):
        # A pass costs little. Trained from scratch, the loss grows sharper than it was calibrated.
        defaults |= {"num_pert": 50, "lr_schedule": "linear"}
    if spec.method == "fast":
        defaults |= _FAST_DEFAULTS
    if spec.method in FIRST_ORDER:
        adaptive = 3e-3 if images else 2e-5
        defaults["lr"] = 0.05 if images else 1e-3
        defaults["server_lr"] = 1.0 if spec.method == "fedavg" else adaptive
    if spec.compression != "none":
        defaults["compression_bits"] = 1 if spec.compression == "sign" else 8
    if spec.aggregation_mode == "async":
        defaults["commit_replies"] = -(-sampled // 2)
    if spec.aggregation in ("trim", "krum") or spec.byz_type:
        defaults["num_byz"] = max(1, sampled // 4)
    if spec.dp_epsilon:
        defaults |= {"dp_delta": DELTA, "dp_clip": 1.0}
    return defaults


def check_given(spec: Spec) -> None:
    """Refuse given options that cannot hold together, whatever the others turn out to be."""
    given = spec.model_fields_set
    for name, known in CHOICES.items():
        if (value := getattr(spec, name)) not in known:
            raise InputError(
                f"{flag(name)}={value!a} is not one of {', '.join(known)}, or of a --plugin"
                + suggestion(value.lower(), known)
            )
    on = _switched_on(spec)
    for first, others, reason in _CLASHES:
        if first in on and (second := next((other for other in others if other in on), None)):
            one, other = (_typed(on[p], getattr(spec, on[p])) for p in (first, second))
            raise InputError(f"{one} and {other} do not go together: {reason}")
    if spec.dataset in IMAGE_TASKS:
        check_for_module(spec)
    if spec.answers and spec.dataset in ("squad", "drop", "xsum"):
        raise InputError(f"--answers: {spec.dataset} generates text, and has no labels")
    if {"num_clients", "num_sample_clients"} <= given:
        _at_most(spec, "num_sample_clients", "num_clients")
    if {"rank", "perturbation"} <= given and spec.rank > 1 and spec.perturbation != "lowrank":
        raise InputError(f"--rank={spec.rank} needs --perturbation=lowrank")
    if spec.method == "fast" and spec.lr and spec.lr < 1e-3:
        raise InputError(
            f"--lr={spec.lr:g} would not move the model: with --method=fast it is a share of a "
            "Gauss-Newton step. Leave out --lr, --mu and --num-pert for that method's defaults"
        )
    if spec.most_directions * spec.local_update_steps * spec.most_groups > MAX_SLOPES:
        late = ", times the rounds that a commit may span," * (spec.most_groups > 1)
        raise InputError(f"--num-pert times --local-update-steps{late} is over {MAX_SLOPES:,}")
    if spec.most_directions * spec.train_batch_size > MAX_LOSSES:
        raise InputError(f"--num-pert times --train-batch-size is over {MAX_LOSSES:,}")


def check_whole(spec: Spec) -> None:
    """Refuse what shows only once every option is known."""
    check_given(spec)
    fields = type(spec).model_fields
    _at_most(spec, "commit_replies", "num_sample_clients")
    if spec.final_num_pert:
        _at_most(spec, "num_pert", "final_num_pert")
    faulty = spec.num_byz or 0
    needed = {"trim": 2 * faulty + 1, "krum": 2 * faulty + 3}.get(spec.aggregation, 1)
    if spec.num_sample_clients < needed:
        raise InputError(
            f"--aggregation={spec.aggregation} with --num-byz={faulty} needs "
            f"--num-sample-clients={needed} or more"
        )
    if faulty >= spec.num_clients:
        raise InputError(f"--num-byz={faulty} leaves none of {spec.num_clients} clients sound")
    if spec.compression == "sign" and spec.compression_bits != 1:
        raise InputError("--compression=sign has one bit; leave out --compression-bits")
    for piece, needs, names in _DETAILS:
        for name in names:
            if piece not in _switched_on(spec) and getattr(spec, name) != fields[name].default:
                raise InputError(f"{flag(name)} would have no effect without {needs}")
    if spec.dp_epsilon and spec.lr is None:
        raise InputError("--dp-epsilon needs --lr: calibrating one would read the data unprotected")


def check_for_module(spec: Spec) -> None:
    if name := next((name for name in _FOR_TEXT if getattr(spec, name)), None):
        raise InputError(f"{flag(name)} is for language models, and {spec.dataset} has none")


def _switched_on(spec: Spec) -> dict[str, str]:
    """Each such piece, with its option."""
    return {piece: name for piece, (name, test) in _PIECES.items() if test(getattr(spec, name))}


def _at_most(spec: Spec, less: str, more: str) -> None:
    if (getattr(spec, less) or 0) > getattr(spec, more):
        one, other = (_typed(name, getattr(spec, name)) for name in (less, more))
        raise InputError(f"{one} is more than {other}")


def _typed(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={value}"
