"""The Triton kernels, without a GPU: their results, their compilation, and what they save."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.traffic import reference_round
from tests.commands import ROOT
from tests.engines import KEYS, Bench, random_batch
from tests.models import tiny_model
from zo_fed.zo.noise import Noise
from zo_fed.zo.update import Trajectory

triton = pytest.importorskip("triton")


def compare_with_the_tensor_code():
    """With a short table, so that each matrix has many blocks."""
    sys.modules["zo_fed.zo.directions"].Noise = lambda table, *rest: Noise(table[:2048], *rest)
    for case, only, dtype, tolerance in (
        ("opt", "", torch.float32, 2e-5),
        ("gpt2", "weight", torch.float16, 1e-2),
    ):
        model, batch = tiny_model(case, num_hidden_layers=1), random_batch()
        plain, fused = Bench(model, only=only), Bench(model, only=only, fused=True, dtype=dtype)
        for bench in (plain, fused):
            bench.weights.advance(Trajectory(0, 0.5).step(KEYS, np.ones(3), 0.01), bench.space)
        torch.testing.assert_close(fused.weights.exact, plain.weights.exact)
        np.testing.assert_allclose(fused.losses(batch), plain.losses(batch), atol=tolerance)


def test_in_tritons_interpreter_the_kernels_equal_the_tensor_code():
    """Triton reads this variable when it is imported."""
    code = f"import {__name__} as own; own.compare_with_the_tensor_code()"
    interpreting = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=interpreting, check=True)


@pytest.fixture(scope="module")
def counted():
    return reference_round(fused=True)


def test_a_reference_round_has_few_launches_and_little_traffic(counted):
    assert len(counted.kernels) < counted.launches <= 600
    assert 2e9 < counted.bytes <= 12e9
    assert counted.waits == 1


@pytest.mark.parametrize("architecture", [80, 90])
def test_each_kernel_compiles(counted, architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    kinds = {torch.float32: "*fp32", torch.int64: "*i64", int: "i32", float: "fp32"}
    launches = {kernel: rest for kernel, *rest in counted.kernels}
    assert len(launches) == 3
    for kernel, (arguments, options) in launches.items():
        given = list(zip(kernel.params, arguments, strict=True))
        constants = {p.name: value for p, value in given if p.is_constexpr or value is None}
        signature = {
            p.name: "constexpr" if p.name in constants else kinds[getattr(v, "dtype", type(v))]
            for p, v in given
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, target, options).asm["cubin"]
