"""`fast` with one part changed, for `python -m benchmarks.learning`."""

from dataclasses import replace

import numpy as np

from zo_fed.zo.fast import FAST, ODDS_RANGE
from zo_fed.zo.rge import RGE


def gradient_over_trace(losses, slopes):
    """The plain gradient, at about the longest step that is stable along the steepest axis."""
    odds = np.clip(np.expm1(losses), *ODDS_RANGE)
    return slopes.sum(axis=1) / (slopes**2 / odds).sum() * len(slopes)


def mean_of_own_steps(reports, weights):
    return np.mean([FAST.aggregate(own[None]) for own in reports], axis=0)


PLAIN = replace(FAST, report=gradient_over_trace, report_size=RGE.report_size, aggregate=None)
ALONE = replace(FAST, aggregate=mean_of_own_steps)


def ablations(one_label_each: dict) -> dict[str, dict]:
    """The rounds give each about the same number of forward passes."""
    return {
        "As it is": {"iterations": 12},
        "Gradient steps in place of Gauss-Newton": {"iterations": 12, "variant": PLAIN},
        "All tokens probed, 16 directions": {
            "iterations": 12,
            "num_pert": 16,
            "variant": replace(FAST, reads_only=False),
        },
        "32 directions": {"iterations": 36, "num_pert": 32},
        "All blocks": {"iterations": 6, "trainable": "q_proj,out_proj,fc?,!bias"},
        "Not scaled by the weights": {
            "iterations": 12,
            "mu": 0.003,
            "variant": replace(FAST, relative=False),
        },
        "bfloat16": {"iterations": 12, "model_dtype": "bfloat16"},
        "One label a client": {"iterations": 12, **one_label_each},
        "One label a client, each solving alone": {
            "iterations": 12,
            "variant": ALONE,
            **one_label_each,
        },
    }
