"""What the methods' part is in opening a run of ledger format 1."""

from zo_fed.config.section import Values
from zo_fed.methods.fast import Fast
from zo_fed.methods.rge import Rge
from zo_fed.zo.terms import Family, Rule


def family_and_rule(spec: Values) -> tuple[Family, Rule]:
    """Its entries left these unsaid. This describes them, so it stays when a method changes."""
    method, decay = spec["method"], spec["weight_decay"]
    if method in ("fedavg", "fedadam", "fedadagrad", "fedyogi"):
        return Family(), Rule("weights")
    family = Family(spec["perturbation"], spec["rank"])
    if method == "fast":
        family = Family(spec["perturbation"], spec["rank"], "upper-matrices", "relative")
    if spec.get("optimizer") == "adam":
        return family, Rule("adam", 0.0, decay, spec["beta1"], spec["beta2"])
    smoothing = spec["hessian_smooth"] if method == "hiso" else None
    return family, Rule("sgd", spec["momentum"], decay, preconditioning=smoothing)


def resumed_options(spec: Values, last: Family) -> Values:
    """A run of `fast` in whole matrices goes on with factored probes, and with their defaults."""
    if spec["method"] != "fast" or last.tensors != "upper-matrices":
        return spec
    kept = {name: spec[name] for name in spec if name not in Rge.Options.model_fields}
    return kept | Fast.defaults_for(kept) | {n: spec[n] for n in ("iterations", "train_batch_size")}
