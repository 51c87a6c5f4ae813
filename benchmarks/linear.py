"""A plugin: `--dataset=mnist-linear` is MNIST with one linear layer, for grids of many runs."""

from dataclasses import replace

from torch import nn

import zo_fed
from zo_fed.tasks.catalog import TASKS


def model() -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(14 * 14, 10))


zo_fed.register_task("mnist-linear", replace(TASKS["mnist"], model=model))
