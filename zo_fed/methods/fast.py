"""`--method fast`: Gauss-Newton steps from factored probes. See docs/fast.md.

Each round has a new grid of directions in each of a few layers. A client measures every example's
slope along all of them, and finds the step that best corrects its examples while it changes the
layers' outputs least. It sends that step's coefficients, and the master takes their mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from zo_fed.config.section import Section, Values, option
from zo_fed.errors import InputError
from zo_fed.methods.method import MOST_SCALARS, Method, Plan, Report, State, Update
from zo_fed.tasks.options import generates
from zo_fed.zo.addresses import choose
from zo_fed.zo.factors import Factors, LayerFactors
from zo_fed.zo.terms import DEEPEST, Array, Family, Grid, Terms

if TYPE_CHECKING:
    from zo_fed.participant.client import Client
    from zo_fed.stages.aggregation import Reports

# A step's noise adds up over the rounds, so after this many it shrinks as one over their root.
DECAY_ROUNDS = 100
# The solve takes time in the cube of the batch's size.
LARGEST_BATCH = 1024


class Fast(Method):
    class Options(Section):
        """Factored probes"""

        num_pert: int = option(16, "The number of probes of each probed layer.", ge=1)
        num_inputs: int = option(
            88,
            "The number of input vectors along which each probed layer may change in a round.",
            ge=1,
            le=1024,
        )
        probed_layers: int = option(
            6, "The number of layers that one round probes and trains.", ge=1, le=DEEPEST
        )
        mu: float = option(
            0.02, "The length of a probe, as a share of the layer's activations.", ge=1e-4, le=1
        )

    # With 6 bits, these grids are the largest that keep a round under 16 KB.
    defaults = {
        "lr": 1.0,
        "lr_schedule": "linear",
        "iterations": 100,
        "train_batch_size": 64,
        "batch_order": "epochs",
        # Every client's step is as long, so one with a few examples would drown the others'.
        "weighting": "examples",
        "compression": "quantization",
        "compression_bits": 6,
    }
    incompatible = {
        "--lora": "it has low-rank directions of its own",
        "--prefix-tokens": "it trains linear layers, and a prefix is none",
        "--objective": "it needs the margins of a cross-entropy",
        "--dp-epsilon": "no clip bounds an example's effect on the solution for its batch",
        "--compression=sign": "one bit is too coarse for its steps",
    }

    # The fall in margin that a step seeks for an example that is surely wrong.
    gain = 8.0
    # Damping, in mean eigenvalues of the examples' Gram matrix.
    damping = 0.7
    # What is added to the inputs' covariance before whitening, in median eigenvalues. Only the
    # few large ones are then evened out; with less, long runs harm inputs that they have not seen.
    ridge = 10.0
    # The most that a step changes the layers' outputs, as a share of the activations' size.
    trust = 0.14
    # The anchors' length, against the examples', on a client whose examples all pull one way.
    anchoring = 20.0

    @classmethod
    def defaults_for(cls, given: Values) -> dict[str, Any]:
        defaults = dict(cls.defaults)
        if generates(given):  # every token of an answer is an example then
            defaults["train_batch_size"] = 16
        if given.get("aggregation", "mean") != "mean":  # a faulty client could claim any number
            del defaults["weighting"]
        if given.get("compression", "quantization") != "quantization":
            del defaults["compression_bits"]
        return defaults

    def family(self) -> Family:
        return Family("lowrank", tensors="upper-outputs")

    def grids(self, round: int) -> list[Grid]:
        """At evenly spaced depths. In a model with more layers, these differ by round."""
        options, spacing = self.options, DEEPEST // self.options.probed_layers
        # The margin keeps each depth within one layer, in a model that has just that many.
        [offset] = choose(1, max(1, spacing - 2), self.run.seed, "depths", round)
        depths = np.arange(options.probed_layers) * DEEPEST // options.probed_layers + offset
        return [
            Grid(f"{round}/{number}", options.num_pert, options.num_inputs, min(depth + 2, DEEPEST))
            for number, depth in enumerate(depths.tolist())
        ]

    def plan(self, round: int, lr: float, state: State) -> Plan:
        """Its message is the mean input over the last round's clients, in this round's grids."""
        means = state["means"] if state.get("round") == round else np.zeros(0)
        return Plan(round, lr / (1 + (round - 1) / DECAY_ROUNDS) ** 0.5, message=means)

    def measure(self, client: Client, plan: Plan) -> Report:
        """One row for the step in each layer, and then one for each of the next round's means."""
        grids, coming = self.grids(plan.round), self.grids(plan.round + 1)
        total = np.zeros((len(grids), len(grids[0])))
        for _ in range(self.run.local_update_steps):
            factors = client.probe_layers(grids, self.options.mu, inputs_of=coming)
            probed, ahead = factors.layers[: len(grids)], factors.layers[len(grids) :]
            known = plan.message if len(plan.message) else mean_inputs(probed)
            step = self.solve(Factors(probed, factors.margins, factors.reads), known)
            client.step(*map(Terms, grids, step))
            total += step
        return [*total, *mean_inputs(ahead)]

    def report_sizes(self, plan: Plan) -> list[int]:
        layers, columns = self.options.probed_layers, self.options.num_inputs
        return [self.options.num_pert * columns] * layers + [columns] * layers

    def combine(self, reports: Reports, plan: Plan, state: State) -> Update:
        rows, grids = reports.aggregate(), self.grids(plan.round)
        state.update(round=plan.round + 1, means=np.array(rows[len(grids) :]))
        return [list(map(Terms, grids, rows))]

    def solve(self, factors: Factors, means: Array) -> Array:
        """The step's coefficients, as `[layers, rows * columns]`.

        Each example has an anchor: the same slopes, at the mean input of all clients. The step
        should leave the anchors' margins alone. Without them, a client whose examples share a label
        would only shift every input towards that label.
        """
        layers, count = factors.layers, len(factors.margins)
        pull = np.mean([agreement(layer.slopes) for layer in layers])
        anchors = self.anchoring * pull * np.reshape(means, (len(layers), 1, -1))
        jacobians, weights, to_coefficients = [], [], []
        for layer, anchor in zip(layers, anchors, strict=True):
            # In these coordinates, a step of length 1 changes the output by the activations' size.
            whiten = self.whitening(layer) * np.median(layer.sizes)
            inputs = layer.inputs @ whiten, np.tile(anchor @ whiten, (len(layer.inputs), 1))
            jacobian = np.concatenate([factors.jacobian(layer.slopes, own) for own in inputs])
            jacobians.append(jacobian.reshape(2 * count, -1))
            # Halfway between an equal change of each layer's output, and an equal effect of each.
            weights.append(1 / (np.linalg.norm(jacobians[-1][:count]) or 1))
            to_coefficients.append(whiten.T)

        gram = sum(weight * own @ own.T for weight, own in zip(weights, jacobians, strict=True))
        damping = self.damping * np.diagonal(gram)[:count].mean() or 1
        wrongness = np.exp(-np.logaddexp(0, -factors.margins))
        wanted = np.r_[self.gain * wrongness, np.zeros(count)]
        mixture = np.linalg.solve(gram + damping * np.eye(2 * count), wanted)
        step = np.array([w * mixture @ own for w, own in zip(weights, jacobians, strict=True)])
        step /= max(1.0, float(np.linalg.norm(step)) / self.trust)
        by_grid = step.reshape(len(layers), -1, layers[0].inputs.shape[1])
        return np.reshape(by_grid @ np.array(to_coefficients), step.shape)

    def whitening(self, layer: LayerFactors) -> Array:
        """The matrix that gives the inputs of all tokens about unit covariance."""
        variances, axes = np.linalg.eigh(layer.input_squares / len(layer.sizes))
        # With fewer tokens than input vectors, the median of all would be 0.
        seen = variances[variances > 1e-6 * variances[-1]]
        floor = self.ridge * np.median(seen) if len(seen) else 1
        whiten: Array = axes / np.sqrt(np.maximum(variances, 0) + floor)
        return whiten

    def check(self) -> None:
        if self.run.lr and self.run.lr < 1e-3:
            raise InputError(
                f"--lr={self.run.lr:g} would not move the model: with --method=fast it is a share "
                "of a Gauss-Newton step. Leave out --lr, --mu and --num-pert for its defaults"
            )
        if sum(self.report_sizes(Plan(1, 1))) > MOST_SCALARS:
            raise InputError(
                f"--num-pert times --num-inputs times --probed-layers is over {MOST_SCALARS:,}"
            )
        if self.run.train_batch_size > LARGEST_BATCH:
            raise InputError(f"--method=fast takes a --train-batch-size of at most {LARGEST_BATCH}")


def mean_inputs(layers: Sequence[LayerFactors]) -> Array:
    return np.array([layer.inputs.mean(axis=0) for layer in layers])


def agreement(slopes: Array) -> float:
    """The mean's share of the slopes' squares: 1 if all reads pull alike, and 0 if they cancel."""
    return float(np.sum(slopes.mean(axis=0) ** 2) * len(slopes) / (np.sum(slopes**2) or 1))
