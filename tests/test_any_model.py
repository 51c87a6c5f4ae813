"""Each kind of model under probes, against its stock forward on explicitly perturbed weights."""

import random

import numpy as np
import pytest
import torch

from tests import oracles
from tests.architectures import shrunk, stock_logits, stock_losses
from tests.engines import KEYS, LENGTHS, Bench, linear_layers, random_batch
from tests.models import VOCABULARY, tiny_model
from tests.specs import direction_keys
from zo_fed.engine.architectures import PACKED_ENCODERS
from zo_fed.engine.decoding import Ending
from zo_fed.engine.general import shell
from zo_fed.engine.general.padding import groups_of
from zo_fed.engine.overlay import Probes
from zo_fed.errors import InputError
from zo_fed.tasks.batches import Batch, Example

_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LATENT |= {"v_head_dim": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_DENSE = (
    "bloom mpt falcon gptj codegen gpt_bigcode openai-gpt phi stablelm starcoder2 cohere gemma2"
)
_DENSE += " olmo xglm biogpt ctrl persimmon nemotron glm helium bart"
_EXPERTS = "mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss"
CAUSAL = {
    **{name: {} for name in f"{_DENSE} {_EXPERTS}".split()},
    "deepseek_v3": _LATENT,
    # State spaces, convolutions and linear attention.
    "mamba": {},
    "falcon_mamba": {},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 8},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "qwen3_next": _LINEAR,
    "rwkv": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "bert": {"is_decoder": True},
}
OTHERS = [
    *((name, kind) for name in PACKED_ENCODERS for kind in ("masked", "classifier")),
    *((name, "masked") for name in ("albert", "electra", "deberta-v2", "mpnet")),
    *((name, "classifier") for name in ("gpt2", "llama", "bart", "deberta-v2")),
    *((name, "encoder-decoder") for name in ("t5", "mt5", "bart", "marian", "pegasus")),
]


def batch_for(kind, architecture="", answers=(7, 11, 13), reads=1, lengths=(3, 17, 5, 9, 12)):
    rng, examples = random.Random(0), []
    for length in lengths:
        tokens = (0, *rng.choices(range(3, VOCABULARY), k=length), 2)
        targets = tuple(rng.choices(range(3 if answers else VOCABULARY), k=reads))
        tail = {"masked": rng.randrange(length), "classifier": length + 1}.get(kind, 0)
        examples.append(Example(tokens, targets, tail, 2 * (architecture == "bert")))
    return Batch([*examples, examples[-1]], (0, 1, 2) if kind == "classifier" else answers)


def model_for(architecture, kind):
    return shrunk(architecture, kind, **{"num_labels": 3} if kind == "classifier" else {})


def assert_matches_stock(model, kind, batch, family, **options):
    bench, expected = Bench(model, family, kind=kind, **options), []
    for key, length in zip(KEYS, LENGTHS, strict=True):
        z = oracles.directions(key, bench.trained, family)
        expected.append(stock_losses(model, kind, batch, oracles.moved(bench.trained, z, length)))
    assert (expected[1] - expected[0]).abs().max() > 2e-4
    np.testing.assert_allclose(bench.losses(batch), torch.stack(expected), atol=3e-5, rtol=1e-5)
    return bench


@pytest.mark.parametrize("architecture", CAUSAL)
def test_a_wide_sample_of_causal_architectures_is_right(architecture):
    model = shrunk(architecture, **CAUSAL[architecture])
    assert_matches_stock(model, "causal", batch_for("causal", lengths=(3, 9)), "gaussian")
    texts = batch_for("causal", answers=None, reads=3, lengths=(3, 9))
    bench = assert_matches_stock(model, "causal", texts, "lowrank")
    assert bench.engine.name == "general"

    prompts = [example.tokens for example in texts.examples[:2]]
    [decoded] = bench.engine.decode(prompts, None, Ending(lambda token: False, 3))
    for prompt, tokens in zip(prompts, decoded, strict=True):
        logits = stock_logits(model, "causal", Example((*prompt, *tokens[:-1]), tuple(tokens)))
        assert logits.argmax(1).tolist() == tokens


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("bert", {}, "depend on the tokens after it"),
        ("xlm", {}, "depend on the tokens after it"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "depend on the tokens after it"),
        ("xlnet", {}, ""),
    ],
)
def test_one_that_would_be_scored_wrongly_is_refused_by_name(architecture, settings, reason):
    with pytest.raises(InputError, match=f'"{architecture}" .*{reason}'):
        Bench(shrunk(architecture, **settings))


@pytest.mark.parametrize(("architecture", "kind"), OTHERS)
@pytest.mark.parametrize("family", ["gaussian", "lowrank"])
def test_the_other_kinds_are_right(architecture, kind, family):
    model, batch = model_for(architecture, kind), batch_for(kind, architecture)
    bench = assert_matches_stock(model, kind, batch, family)
    assert (bench.engine.name == "packed") == (architecture in PACKED_ENCODERS)
    if kind == "encoder-decoder":
        assert_matches_stock(model, kind, batch_for(kind, answers=None, reads=3), family)


@pytest.mark.parametrize(
    ("kind", "only"),
    [
        ("masked", "layer.1."),
        ("masked", "cls"),
        ("classifier", "pooler"),
        ("classifier", "embeddings.LayerNorm"),
    ],
)
def test_an_encoders_probes_may_begin_anywhere(kind, only):
    assert_matches_stock(
        model_for("bert", kind), kind, batch_for(kind, "bert"), "gaussian", only=only
    )


@pytest.mark.parametrize(
    "hardware",
    [{"budget": 1}, {"budget": 2**20, "workers": 2}, {"batched": True}, {"isolated": True}],
    ids=str,
)
@pytest.mark.parametrize("case", ["opt", "gpt2", "gemma3"])
def test_any_way_to_run_the_general_engine_gives_the_same(case, hardware):
    for family in ("gaussian", "lowrank"):
        bench = assert_matches_stock(
            tiny_model(case), "causal", random_batch(), family, packs=False, **hardware
        )
        assert bench.engine._passes.can_vectorise


def test_probes_write_nothing_and_share_the_layers_below_them_and_compute_few_logits():
    model, batch = tiny_model("llama", vocab_size=20_000), random_batch(lengths=(9, 9))
    bench = Bench(model, only="layers.2.", packs=False)
    versions = [weight._version for weight in bench.weights.exact.values()]
    products = []
    with pytest.MonkeyPatch.context() as patch:

        def counting(product, x, *rest, multiply=shell.multiply):
            products.append((product.weight, len(x)))
            return multiply(product, x, *rest)

        patch.setattr(shell, "multiply", counting)
        bench.losses(batch)
    assert {(name.split(".")[2], copies) for name, copies in products} == {
        ("0", 1),
        ("1", 1),
        ("2", 3),
    }
    assert len(products) == 3 * 7
    assert versions == [weight._version for weight in bench.weights.exact.values()]


@pytest.mark.parametrize("architecture", ["phi", "mixtral"])
@pytest.mark.parametrize("budget", [2**26, 2**17])
def test_low_rank_slopes_survive_half_precision(architecture, budget):
    model, batch = shrunk(architecture), batch_for("causal")
    keys, lengths = direction_keys(0, 1, 0, 9), np.r_[0, np.full(8, 1e-4)]
    slopes = []
    for dtype in (torch.float32, torch.bfloat16):
        losses = Bench(model, "lowrank", dtype=dtype, budget=budget).losses(batch, keys, lengths)
        slopes.append((losses[1:] - losses[0]).ravel())
    assert np.corrcoef(slopes)[0, 1] > 0.99


@pytest.mark.parametrize("architecture", ["t5", "bart"])
def test_an_encoder_decoder_model_decodes_greedily_at_each_probe(architecture):
    model = shrunk(architecture, "encoder-decoder")
    model.generation_config.num_beams, model.generation_config.no_repeat_ngram_size = 3, 1
    bench = Bench(model, kind="encoder-decoder")
    prompts = [example.tokens for example in batch_for("causal").examples]
    ending = Ending(lambda token: token % 5 == 0, 4)
    decoded = bench.engine.decode(prompts, Probes(bench.space, KEYS, LENGTHS), ending)
    for key, length, rows in zip(KEYS, LENGTHS, decoded, strict=True):
        weights = oracles.moved(bench.trained, oracles.directions(key, bench.trained), length)
        for prompt, tokens in zip(prompts, rows, strict=True):
            example = Example((*prompt, *tokens[:-1]), tuple(tokens))
            assert (
                stock_logits(model, "encoder-decoder", example, weights).argmax(1).tolist()
                == tokens
            )
            assert not any(map(ending.stops, tokens[:-1]))
            assert len(tokens) == 4 or ending.stops(tokens[-1])


@pytest.mark.parametrize(
    ("architecture", "kind", "only"),
    [
        *((name, "causal", "") for name in ("phi", "mamba", "mixtral", "falcon")),
        ("t5", "encoder-decoder", "decoder.block.1.layer.2"),
        # In lower blocks, the packed engine leaves out what returns through the other tokens.
        ("roberta", "masked", "layer.1.output"),
        ("distilbert", "masked", "layer.1.attention.out_lin"),
        ("bert", "classifier", "layer.1.attention.self.query"),
    ],
)
def test_factored_probes_equal_autograd(architecture, kind, only):
    model, batch = model_for(architecture, kind), batch_for(kind, architecture)
    layers = {n: v for n, v in linear_layers(model, only).items() if "dt_proj" not in n}
    if kind == "classifier":
        layers["classifier.weight"] = [torch.randn(3, 3), torch.randn(2, 32)]
    found = Bench(model, kind=kind, budget=2**19, workers=2).factors(batch, layers, 1e-3)
    seen = {}
    for name in layers:
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(
            lambda _, args, y, name=name: seen.update({name: (args[0], y)})
        )
    for number, example in enumerate(batch.examples):
        [logits] = stock_logits(model.requires_grad_(), kind, example)[:, list(batch.answers)]
        [target] = example.targets
        margin = logits[torch.arange(3) != target].logsumexp(0) - logits[target]
        assert found.margins[number] == pytest.approx(margin.item(), abs=1e-4)
        for (name, (outputs, inputs)), own in zip(layers.items(), found.layers, strict=True):
            x, y = seen[name]
            [slope] = torch.autograd.grad(margin, y, retain_graph=True)
            x, slope = (
                v.flatten(0, -2)[-1 - example.tail % (v.numel() // v.shape[-1])].detach()
                for v in (x, slope)
            )
            np.testing.assert_allclose(own.inputs[number], inputs @ x, atol=1e-3)
            tolerance = 0.03 * np.abs(own.slopes).max() + 5e-3
            np.testing.assert_allclose(own.slopes[number], outputs @ slope, atol=tolerance)


@pytest.mark.parametrize("architecture", ["roberta", "distilbert"])
def test_a_masks_probes_attend_to_the_tokens_after_it_too(architecture):
    model, batch = shrunk(architecture, "masked"), batch_for("masked")
    layers = linear_layers(
        model, "layer.0.ffn.lin2" if "distil" in architecture else "layer.0.output"
    )
    packed, general = (
        Bench(model, kind="masked", packs=packs).factors(batch, layers, 1e-3)
        for packs in (True, False)
    )
    # With one block above the probe, no other token can carry it back to the mask.
    np.testing.assert_allclose(packed.layers[0].slopes, general.layers[0].slopes, atol=5e-3)
    assert np.abs(general.layers[0].slopes).max() > 0.2


def test_groups_hold_each_example_once_with_little_padding():
    lengths = [1 + int(random.Random(n).gammavariate(1.4, 8.5)) for n in range(200)]
    groups = groups_of(lengths, 400)
    assert sorted(index for group in groups for index in group) == list(range(200))
    padded = [len(group) * max(lengths[index] for index in group) for group in groups]
    assert max(padded) <= 400
    assert sum(padded) < 1.3 * sum(lengths)
