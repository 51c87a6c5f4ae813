"""zo-fed run --plugin examples/estimator.py --grad-estimate-method=five-point

A new estimator: the five-point difference, whose error falls with the fourth power of mu.
"""

import numpy as np

import zo_fed


def five_point(losses, keys, mu):
    """`losses(keys, lengths)` gives each example's loss at each w + length z: `[keys, examples]`.

    Returns the losses `[examples]` and the slopes `[directions, examples]`.
    """
    lengths = mu * np.array([-2.0, -1, 1, 2])
    measured = losses(np.tile(keys, 4), lengths.repeat(len(keys)))
    far_behind, behind, ahead, far_ahead = np.split(measured, 4)
    return measured.mean(axis=0), (8 * (ahead - behind) - (far_ahead - far_behind)) / (12 * mu)


zo_fed.register_estimator("five-point", five_point)
