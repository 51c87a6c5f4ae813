"""The randomised gradient estimate of DeComFL, and a learning rate for it."""

from zo_fed.zo.method import Method

RGE = Method(
    report=lambda losses, slopes: slopes.mean(axis=1),
    report_size=lambda directions: directions,
    aggregate=lambda reports, weights: weights @ reports / weights.sum(),
)

# With a few clients, this many each measure the curvature to about a quarter.
CALIBRATION_DIRECTIONS = 16
# Fitted once, to the best rate of a sweep on SST-2; docs/method.md has the figures.
_SHARE_OF_STABLE_RATE = 0.02


def learning_rate(curvature: float, directions: int, momentum: float) -> float:
    """A step along P random directions is stable below about P over the Hessian's trace.

    `curvature` stands in for that trace. It is the mean squared slope of single examples, which
    estimates the trace of the empirical Fisher matrix and, unlike a second difference, is never
    negative. Momentum lengthens each step by 1 / (1 - momentum).
    """
    return float(f"{_SHARE_OF_STABLE_RATE * directions * (1 - momentum) / curvature:.2g}")
