"""Images, and any `torch.nn.Module`."""

import copy
import io
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import zo_fed
from tests import oracles
from tests.commands import call, lines, losses
from tests.samples import stripes, write_hub, write_idx
from zo_fed.errors import InputError
from zo_fed.tasks.catalog import IMAGE_SETS
from zo_fed.tasks.images import Network
from zo_fed.tasks.sources import Hub


def test_an_image_run_learns_over_grpc_as_in_the_simulation_and_exports(roles):
    write_idx("train", 300)
    write_idx("t10k", 50)
    options = ["--dataset=mnist", "--data-dir=data", "--num-clients=2", "--iterations=12"]
    options += ["--num-pert=30", "--lr=0.01", "--dirichlet-alpha=1", "--threads=1", "--device=cpu"]
    started = [
        roles.start(role, *options, "--output-dir=run")
        for role in ("master", "client", "client", "eval")
    ]
    assert call("simulate", *options, "--output-dir=simulated") == 0
    for role in started:
        role.finish()
    assert losses("run") == pytest.approx(losses("simulated"), abs=1e-3)
    first, last = lines("run", "eval")
    assert last["loss"] < first["loss"] - 0.02

    assert call("export", "run", "out") == 0
    (model := Network((1, 28, 28))).load_state_dict(load_file("out/model.safetensors"))
    pixels, labels = map(torch.tensor, stripes(50))
    logits = model((pixels[:, None] / 255 - 0.13) / 0.31)
    assert last["loss"] == pytest.approx(
        nn.functional.cross_entropy(logits, labels).item(), abs=1e-5
    )
    assert last["accuracy"] == pytest.approx((logits.argmax(1) == labels).double().mean().item())


@pytest.mark.parametrize(
    ("task", "hub", "column", "shape"),
    [
        ("mnist", "ylecun/mnist", "image", (28, 28)),
        ("fashion", "zalando-datasets/fashion_mnist", "image", (28, 28)),
        ("cifar10", "uoft-cs/cifar10", "img", (32, 32, 3)),
    ],
)
def test_the_hubs_images_are_read_and_trained_on(task, hub, column, shape, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    pixels, labels = stripes(6, shape)
    rows = []
    for image, label in zip(pixels, labels.tolist(), strict=True):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        rows.append({column: {"bytes": file.getvalue(), "path": "a.png"}, "label": label})
    write_hub(Hub(hub, validation="test"), rows)
    found = IMAGE_SETS[task].from_scratch().data("validation", None)
    assert (np.moveaxis(found.pixels, 1, -1).reshape(pixels.shape) == pixels).all()
    assert (found.targets == labels).all()
    assert (
        zo_fed.simulate(dataset=task, iterations=1, quiet=True).summary["final_eval"]["examples"]
        == 6
    )


def test_one_set_of_idx_files_is_split_and_a_broken_one_named():
    write_idx("t10k", 50)
    task = IMAGE_SETS["mnist"].from_scratch()
    train, held = (task.data(split, Path("data")) for split in ("train", "validation"))
    assert (len(train), len(held)) == (40, 10)
    assert len({image.tobytes() for image in (*train.pixels, *held.pixels)}) == 50
    (labels := Path("data/t10k-labels-idx1-ubyte")).write_bytes(labels.read_bytes()[:-1])
    with pytest.raises(InputError, match="t10k-labels-idx1-ubyte is not a whole IDX file"):
        task.data("train", Path("data"))


class Awkward(nn.Module):
    """Statistics, dropout, a tied and a frozen tensor, a branch on values, and writes in place."""

    def __init__(self):
        super().__init__()
        self.first, self.again, self.last = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.again.weight = self.first.weight
        self.last.bias.requires_grad_(False)
        self.norm = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = self.again(self.norm(self.first(x.mul_(self.calls))).tanh())
        return self.last(x if x.abs().max() < 1e6 else x * 0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_any_module_trains_as_plain_sgd_would_and_keeps_its_buffers(reduction):
    torch.manual_seed(0)
    x = torch.randn(8, 3)
    y, model = x.sum(1, keepdim=True), Awkward()
    base = copy.deepcopy(model).eval()
    options = {
        "num_clients": 1,
        "iterations": 4,
        "num_pert": 2,
        "lr": 0.05,
        "mu": 0.01,
        "threads": 2,
    }
    pairs = torch.utils.data.TensorDataset(x, y)
    run = zo_fed.train(
        model, nn.MSELoss(reduction=reduction), pairs, pairs, device="cpu", **options
    )

    weights = {name: p.detach() for name, p in base.named_parameters() if p.requires_grad}

    def loss(at):
        output = torch.func.functional_call(copy.deepcopy(base), at, x.clone())
        return nn.functional.mse_loss(output, y).item()

    for round in range(1, 5):
        zs = [
            oracles.directions(oracles.key_at(f"365/direction/{round}/0", p), weights)
            for p in (0, 1)
        ]
        slopes = [(loss(oracles.moved(weights, z, 0.01)) - loss(weights)) / 0.01 for z in zs]
        for slope, z in zip(slopes, zs, strict=True):
            weights = oracles.moved(weights, z, -0.05 * slope / 2)
    expected = base.state_dict() | weights | {"again.weight": weights["first.weight"]}
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), atol=1e-4, rtol=0)
    assert run.summary["final_eval"]["loss"] == pytest.approx(loss(weights), abs=1e-3)
    assert "accuracy" not in run.summary["final_eval"]


@pytest.mark.parametrize("through_a_view", [False, True])
def test_a_forward_pass_cannot_write_the_weights(through_a_view):
    class Writing(nn.Linear):
        def forward(self, x):
            (self.weight.data if through_a_view else self.weight).mul_(2)
            return super().forward(x)

    model, pairs = Writing(2, 1), [(torch.ones(2), torch.ones(1))] * 4
    before = model.weight.clone()
    with nullcontext() if through_a_view else pytest.raises(InputError, match="changes its own"):
        run = zo_fed.train(model, nn.MSELoss(), pairs, pairs, iterations=1, lr=1e-9, device="cpu")
        assert run.evaluations[1]["loss"] == pytest.approx(run.evaluations[0]["loss"])
    torch.testing.assert_close(model.weight, before)


def test_the_networks_first_values_follow_from_the_seed_alone():
    torch.manual_seed(7)
    for name, tensor in Network((1, 28, 28)).named_parameters():
        layer, part = name.split(".")
        keys = [oracles.key_at(f"7/network/{layer}/{part}", n) for n in range(tensor.numel())]
        inputs = {"first": 25, "second": 16 * 25, "last": 32 * 49}[layer]
        expected = torch.tensor([(key >> 40) / 2**23 - 1 for key in keys]) / inputs**0.5
        torch.testing.assert_close(tensor.detach().flatten(), expected)
