"""No example affects another's losses, and none moves a private release beyond its bound."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import zo_fed
from tests.engines import KEYS, LENGTHS, Bench
from tests.models import tiny_model, tiny_tokenizer
from zo_fed.engine.architectures import longest_prompt
from zo_fed.engine.decoding import Ending
from zo_fed.engine.overlay import Probes
from zo_fed.stages.privacy import Mechanism
from zo_fed.tasks.batches import Batch, Example

POISON = 599
PROMPTS = [(0, 5, 9), (0, 5, POISON, 8), (0, 7, 4, 3, 2), (0, 5), (6, 2, 3), (POISON,)]
CLEAN = [index for index, prompt in enumerate(PROMPTS) if POISON not in prompt]


def poisoned(case, size, token=POISON, **settings):
    """OPT-350m and OLMo 2 give a block its input without a norm, so a size reaches its products."""
    model = tiny_model(case, tie_word_embeddings=False, **settings)
    model.get_input_embeddings().weight[token] *= size
    return model


OVERFLOWS = pytest.mark.parametrize(
    ("case", "size", "dtype"),
    [
        ("opt-350m", 1e7, torch.float16),
        ("olmo2", 1e7, torch.float16),
        ("opt-350m", 1e25, torch.bfloat16),
        ("opt-350m", 1e21, torch.float32),  # finite keys, whose scores are not
        ("opt-350m", 1e38, torch.float32),
        ("mistral", torch.nan, torch.float32),
    ],
)


@OVERFLOWS
@pytest.mark.parametrize("order", [1, -1])
def test_an_overflow_stays_in_its_example(case, size, dtype, order):
    bench = Bench(poisoned(case, size), "lowrank", dtype=dtype)
    examples = [Example(prompt, (1,)) for prompt in PROMPTS]
    together = bench.losses(Batch(examples[::order], (7, 11)))[:, ::order]
    without = bench.losses(Batch([examples[n] for n in CLEAN], (7, 11)))
    assert not np.isfinite(together).all()
    assert np.isfinite(without).all()
    np.testing.assert_allclose(together[:, CLEAN], without, atol=10 * torch.finfo(dtype).eps)


@OVERFLOWS
def test_an_overflow_stays_out_of_other_continuations(case, size, dtype):
    bench, ending = Bench(poisoned(case, size), dtype=dtype), Ending(lambda _: False, 4)
    [together] = bench.engine.decode(PROMPTS, None, ending)
    [without] = bench.engine.decode([PROMPTS[n] for n in CLEAN], None, ending)
    assert [together[n] for n in CLEAN] == without
    assert together[-1] == [] != without[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_an_isolated_engine_not_even_rounding_depends_on_the_batch(dtype):
    bench = Bench(tiny_model("llama"), isolated=True, dtype=dtype, workers=2)
    examples = [Example((0, *range(2, length)), (1,)) for length in (3, 9, 40, 17)]
    alone = [bench.losses(Batch([example], (7, 11))) for example in examples]
    assert np.array_equal(bench.losses(Batch(examples, (7, 11))), np.hstack(alone))
    at = Probes(bench.space, KEYS, LENGTHS), Ending(lambda _: False, 3)
    together = bench.engine.decode(PROMPTS, *at)
    assert [own[:1] for own in together] == bench.engine.decode(PROMPTS[:1], *at)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_the_longest_prompt_does_not_change_the_others_rotary_positions(kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    if kind == "longrope":
        factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        rope |= factors | {"original_max_position_embeddings": 16}
    model = tiny_model("llama", rope_parameters=rope)
    short, long = (Example((5, 9, 3, 4) * n, (1,)) for n in (2, longest_prompt(model.config) // 4))
    beside, alone = (Bench(model).losses(Batch(b, (7, 11))) for b in ([short, long], [short]))
    np.testing.assert_allclose(beside[:, :1], alone, atol=1e-6)


@pytest.fixture
def effect(monkeypatch):
    """How far the first example moves a run's first release, in units of the assumed bound."""
    released, release = [], Mechanism.release

    def without_noise(_, losses, slopes, clip, expected):
        loss, means = release(Mechanism(1, 0), losses, slopes, clip, expected)
        scaled = np.append(means / (clip * len(means) ** 0.5), loss * 0.25 / 5)
        released.append(scaled * expected / np.hypot(1, 0.25))
        return loss, means

    def effect(run):
        monkeypatch.setattr(Mechanism, "release", without_noise)
        options = {"dp_epsilon": 2, "dp_clip": 1e-3, "lr": 0.1, "num_clients": 1, "iterations": 1}
        for first in (0, 1):
            monkeypatch.setattr(Mechanism, "sample", lambda _, size, n=first: np.arange(n, size))
            run(**options, data_mode="own", eval_iterations=0, device="cpu", quiet=True)
        with_it, without = released
        assert np.linalg.norm(without) > 1
        return np.linalg.norm(with_it - without)

    return effect


@pytest.mark.parametrize(("size", "mu"), [(1e7, 1e-2), (1, 1e-4)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_no_text_moves_a_private_release_beyond_the_bound(effect, monkeypatch, size, mu, dtype):
    monkeypatch.setattr("zo_fed.engine.cpu_features.FLOAT16", True)
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained("model")
    poisoned("opt-350m", size, tokenizer.unk_token_id).save_pretrained("model")
    words = [word for word in sorted(tokenizer.get_vocab()) if word.isalpha()]
    rows = ["zzz " * 20, *(" ".join(words[n : n + 1 + n % 5]) for n in range(30))]
    Path("train.csv").write_text("text,label\n" + "".join(f"{row},1\n" for row in rows))
    options = {"large_model": "model", "data_dir": ".", "model_dtype": dtype, "mu": mu}
    assert effect(lambda **private: zo_fed.simulate(**options, **private)) <= 1 + 1e-6


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0) / 2)


class Branching(Centred):
    def forward(self, x):
        y = super().forward(x)
        return y if y.sum() > 0 else -y


@pytest.mark.parametrize("kind", [Centred, Branching])
def test_nor_does_a_pair_if_the_forward_mixes_a_batch(effect, kind):
    torch.manual_seed(0)
    x = torch.randn(30, 3) + 2
    x[0] = 1e4
    pairs = [(row, torch.ones(1)) for row in x]

    def run(**private):
        torch.manual_seed(0)
        zo_fed.train(kind(3, 1), nn.MSELoss(), pairs, **private)

    assert effect(run) <= 1 + 1e-6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_private_module_run_without_noise_or_clipping_is_the_plain_run(monkeypatch, dtype):
    monkeypatch.setattr("zo_fed.stages.privacy.discrete_gaussian", lambda _: 0)
    monkeypatch.setattr("zo_fed.engine.cpu_features.BFLOAT16", True)
    options = {"num_clients": 1, "iterations": 2, "lr": 0.1, "mu": 0.1, "train_batch_size": 8}
    options |= {"model_dtype": dtype, "device": "cpu", "quiet": True}
    weights = []
    for private in ({}, {"dp_epsilon": 2, "dp_clip": 100}):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(4, 2))
        pairs = [(torch.randn(1, 3), n % 2) for n in range(8)]
        zo_fed.train(model, nn.CrossEntropyLoss(), pairs, **options, **private)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5 if dtype == "float32" else 1e-2)
