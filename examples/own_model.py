"""zo-fed run --plugin examples/own_model.py --dataset=rings --num-pert=20 --lr=0.1

An own model with own data: a small network learns whether a point lies within a circle.
`python examples/own_model.py` does the same in one process.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import zo_fed


def model():
    return nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))


def data(split, folder):
    """`folder` is this participant's --data-dir. These points need none."""
    points = torch.randn(1000, 2, generator=torch.Generator().manual_seed(len(split)))
    return TensorDataset(points, (points.norm(dim=1) < 1.2).long())


zo_fed.register_task("rings", zo_fed.ModuleTask(model, nn.CrossEntropyLoss(reduction="none"), data))

if __name__ == "__main__":
    run = zo_fed.simulate(dataset="rings", num_pert=20, lr=0.1, iterations=200)
    trained = zo_fed.load_model(run)
    print("Inside, outside:", trained(torch.tensor([[0.0, 0.0], [2.0, 2.0]])).argmax(1).tolist())
