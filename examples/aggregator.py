"""zo-fed run --plugin examples/aggregator.py --aggregation=geometric-median

A new aggregator: the point with the least summed distance to the clients' slopes.
"""

import numpy as np

import zo_fed


def geometric_median(slopes, weights, faulty):
    """From slopes `[clients, n]` and weights `[clients]` to `[n]`, by Weiszfeld's iteration."""
    middle = np.average(slopes, axis=0, weights=weights)
    for _ in range(50):
        distances = np.linalg.norm(slopes - middle, axis=1)
        middle = np.average(slopes, axis=0, weights=weights / np.maximum(distances, 1e-12))
    return middle


zo_fed.register_aggregator("geometric-median", geometric_median)
