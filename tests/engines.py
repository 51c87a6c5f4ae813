"""An engine on a copy of a model, and batches to give it."""

import copy
import random
import re

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from tests.models import VOCABULARY
from tests.specs import direction_keys
from zo_fed.engine.architectures import can_pack
from zo_fed.engine.forward import Engine
from zo_fed.engine.general.padding import Layout
from zo_fed.engine.general.text import GeneralEngine
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import LayerProbes, LayerVectors, Probes
from zo_fed.engine.weights import Weights
from zo_fed.tasks.batches import Batch, Example
from zo_fed.zo.directions import DirectionSpace
from zo_fed.zo.terms import Family

KEYS = direction_keys(0, 1, 0, 3)
LENGTHS = np.array([0.0, 0.02, -0.03])


class Bench:
    def __init__(
        self, model, family="gaussian", rank=1, only="", isolated=False, kind="causal", **hardware
    ):
        self.hardware = Hardware(**hardware)
        own = copy.deepcopy(model).to(self.hardware.device)
        self.trained = {name: p for name, p in model.named_parameters() if only in name}
        shapes = {name: p.shape for name, p in self.trained.items()}
        self.space = DirectionSpace(Family(family, rank), shapes, self.hardware.device)
        self.weights = Weights(own, self.hardware)
        self.weights.prepare_to_train(self.trained)
        if self.hardware.packs and can_pack(own.config, kind):
            self.engine = Engine(own, self.weights, self.hardware, isolated)
        else:
            layout = Layout(
                kind, self.hardware.device, 1, (0,), (2,), (2,) * (kind == "encoder-decoder")
            )
            self.engine = GeneralEngine(own, self.weights, self.hardware, layout, isolated)

    def losses(self, batch, keys=KEYS, lengths=LENGTHS, **options):
        return self.engine.outcomes(batch, Probes(self.space, keys, lengths, **options))[0]

    def factors(self, batch, layers, mu, reads=None):
        device = self.hardware.device
        vectors = [
            LayerVectors(name, u.to(device), v.to(device)) for name, (u, v) in layers.items()
        ]
        reads = reads or range(sum(len(example.targets) for example in batch.examples))
        return self.engine.factors(batch, LayerProbes(self.weights, vectors, mu), reads)


def linear_layers(model, only=""):
    """Three output vectors and two input vectors for each linear layer of the blocks."""
    random, layers = torch.Generator().manual_seed(0), {}
    for name, layer in model.named_modules():
        if (
            isinstance(layer, torch.nn.Linear | Conv1D)
            and re.search(r"\.\d\.", name)
            and only in name
        ):
            out, width = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
            sizes = (3, out), (2, width)
            layers[f"{name}.weight"] = [torch.randn(size, generator=random) for size in sizes]
    return layers


def random_batch(lengths=(1, 17, 5, 9, 12, 3), answers=(7, 11, 13), reads=1, seed=0):
    """Examples that share prefixes, as real ones do, and a repeated one."""
    rng = random.Random(seed)
    examples = []
    for length in lengths:
        tokens = [0, rng.choice([5, 7]), *rng.choices(range(VOCABULARY), k=length)][:length]
        targets = rng.choices(range(len(answers) if answers else VOCABULARY), k=min(reads, length))
        examples.append(Example(tuple(tokens), tuple(targets)))
    return Batch([*examples, examples[-1]], answers)
