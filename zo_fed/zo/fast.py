"""`--method fast`: damped Gauss-Newton steps in a random subspace. See docs/fast.md.

Many cheap directions give a client the slope of each example along each of them: a Jacobian. The
loss's curvature in that subspace follows with no further pass, and dividing by it removes the few
steep directions that cap a plain step.

A client cannot divide alone, for one whose examples share a label would only shift its own bias.
So it condenses its examples into two, and the master solves for all clients together.
"""

import numpy as np

from zo_fed.zo.estimators import Array
from zo_fed.zo.method import Method

# Damping, in medians of the curvature's eigenvalues. It makes a step free of the loss's scale.
DAMPING = 4.0
# The odds against an example are capped, so that a few badly wrong ones cannot take over a step.
ODDS_RANGE = (1e-3, 3.0)
# After this many rounds, steps shrink as one over the root of the round.
DECAY_ROUNDS = 20
# Where the loss is nearly flat, a step is cut to this length, in units of the weights' size.
LONGEST_STEP = 2.0
_CONDENSED = 2


def report(losses: Array, slopes: Array) -> Array:
    """Two condensed examples, each its Jacobian and then its residual; and the damping."""
    # With two answers, this makes J r the gradient and J J^T the Gauss-Newton matrix.
    residuals = np.sqrt(np.clip(np.expm1(np.minimum(losses, 10)), *ODDS_RANGE))
    axes, sizes, mixtures = np.linalg.svd(slopes / residuals, full_matrices=False)
    along_axes = mixtures @ residuals
    damping = DAMPING * np.median(sizes**2) + 1e-30

    # The first is the steepest axis. The second is the rest of the step it would take alone.
    weights = np.zeros((len(sizes), _CONDENSED))
    weights[0, 0] = 1
    rest = (along_axes / (sizes**2 + damping))[1:]
    weights[1:, 1] = rest / (np.linalg.norm(rest) or 1)
    condensed = np.vstack([axes * sizes @ weights, along_axes @ weights])
    return np.append(condensed.T, damping)


def aggregate(reports: Array, weights: Array | None = None) -> Array:
    """The step J (J^T J + damping)^-1 r over all condensed examples, as slopes."""
    weights = np.ones(len(reports)) if weights is None else weights / weights.mean()
    # A client's weight multiplies its squared residuals.
    condensed = (reports[:, :-1] * weights[:, None] ** 0.5).reshape(len(reports) * _CONDENSED, -1)
    jacobian, residuals = condensed[:, :-1].T, condensed[:, -1]
    curvature = jacobian.T @ jacobian + weights @ reports[:, -1] * np.eye(len(residuals))
    step: Array = jacobian @ np.linalg.lstsq(curvature, residuals, rcond=None)[0]
    step /= max(1.0, float(np.linalg.norm(step)) / LONGEST_STEP)
    return step * len(step)  # the update takes the mean over directions


FAST = Method(
    report,
    report_size=lambda directions: _CONDENSED * (directions + 1) + 1,
    aggregate=aggregate,
    schedule=lambda round: float((1 + (round - 1) / DECAY_ROUNDS) ** -0.5),
    reads_only=True,
    upper_matrices=True,
    relative=True,
)
