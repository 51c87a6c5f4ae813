"""The randomised gradient estimate of DeComFL, and a learning rate for it."""

from zo_fed.config.options import Spec
from zo_fed.zo.method import Method

RGE = Method(
    report=lambda losses, slopes: slopes.mean(axis=1),
    report_size=lambda directions: directions,
)

# With a few clients, this many each measure the curvature to about a quarter.
CALIBRATION_DIRECTIONS = 16
# Fitted once, to the best rate of a sweep on SST-2; docs/method.md has the figures.
_SHARE_OF_STABLE_RATE = 0.02
# Of one weight in one step. The curvature says nothing of the loss further off than a probe went,
# and LoRA's grows from almost none as its second factor leaves 0.
_LONGEST_STEP = 1e-3


def learning_rate(curvature: float, spec: Spec) -> float:
    """A step along P random directions is stable below about P over the Hessian's trace.

    `curvature` stands in for that trace. It is the mean squared slope of single examples, which
    estimates the trace of the empirical Fisher matrix and, unlike a second difference, is never
    negative. Momentum lengthens each step by 1 / (1 - momentum). Adam and HiSo get the rate
    at which their steps are as long.
    """
    rate = _SHARE_OF_STABLE_RATE * spec.num_pert * (1 - spec.momentum) / curvature
    # Of one entry of the gradient estimate, were the examples' slopes independent.
    square = curvature / (spec.train_batch_size * spec.num_sample_clients * spec.num_pert)
    rate = min(rate, _LONGEST_STEP * (1 - spec.momentum) / square**0.5)
    if spec.optimizer == "adam":
        rate *= square ** (1 / 2)
    if spec.method == "hiso":  # its running mean H settles where H = square / H^2
        rate *= square ** (1 / 3)
    return float(f"{rate:.2g}")
