"""A plugin: `fast` with one part changed, for `python -m benchmarks.suite --only parts`."""

import zo_fed
from zo_fed.methods.fast import Fast


class Gradient(Fast):
    """With this much damping, the Gram matrix no longer matters. The gain keeps the step's size."""

    damping, gain = 1000.0, 1000 * Fast.gain / (1 + Fast.damping)


class Unwhitened(Fast):
    ridge = 1e6

    def whitening(self, layer):
        """A multiple of the identity, which gives the inputs a mean square of 1."""
        whiten = super().whitening(layer)
        squares = (whiten.T @ layer.input_squares @ whiten).diagonal() / len(layer.sizes)
        return whiten / squares.mean() ** 0.5


class Unanchored(Fast):
    anchoring = 0.0


zo_fed.register_method("fast-gradient", Gradient)
zo_fed.register_method("fast-unwhitened", Unwhitened)
zo_fed.register_method("fast-unanchored", Unanchored)

_SKEWED = {"dirichlet_alpha": 0.1, "weighting": "equal"}
CHANGES = {
    "As it is": {},
    "Gradient steps in place of Gauss-Newton": {"method": "fast-gradient"},
    "Inputs not whitened": {"method": "fast-unwhitened"},
    "One input vector, as in a weight-space probe": {"num_inputs": 1},
    "Clients skewed by label, and weighted equally": _SKEWED,
    "The same without anchors": _SKEWED | {"method": "fast-unanchored"},
}
