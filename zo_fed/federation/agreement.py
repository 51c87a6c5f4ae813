"""Find replicas that have drifted, from sketches of their weights at one round.

A sketch is the weights' norm and a few random projections of them. Two replicas that differ by d
differ by about the norm of d in each projection.
"""

from collections.abc import Sequence

import numpy as np

# As shares of the norm. The first covers the sketch's own float32 sums on any device. The second is
# about 20 times what one step's rounding adds; it grows as the root of their number.
_OF_SUMMING, _OF_A_STEP = 2e-5, 5e-7


def odd_ones(sketches: Sequence[Sequence[float]], trusted: Sequence[bool], steps: int) -> list[int]:
    """The indices of those outside the majority.

    Without a majority, the first that is `trusted` decides. Without one of those, all are odd.
    """
    values = np.array(sketches)
    values[~np.isfinite(values).all(axis=1)] = -1  # diverged replicas agree with one another
    share = _OF_SUMMING + _OF_A_STEP * steps**0.5

    def unlike(reference: np.ndarray) -> list[int]:
        apart = np.abs(values - reference).max(axis=1) > share * abs(reference[0])
        return [int(index) for index in np.flatnonzero(apart)]

    # If there is a majority, the median lies within it.
    if 2 * len(odd := unlike(np.sort(values, axis=0)[len(values) // 2])) < len(values):
        return odd
    return unlike(values[trusted.index(True)]) if any(trusted) else list(range(len(values)))
