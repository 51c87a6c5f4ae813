"""Whole runs on each kind of model: the evaluator scores what the export gives, used plainly."""

import io
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import sentencepiece
import torch
import transformers
from PIL import Image
from tokenizers import processors
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import zo_fed
from tests import oracles
from tests.architectures import shrunk
from tests.commands import call, finish, lines, losses
from tests.models import save_tiny, sentences, tiny_tokenizer
from tests.samples import write_idx
from tests.specs import spec_of, stored_spec
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import LayerProbes, LayerVectors
from zo_fed.errors import InputError
from zo_fed.models.kinds import Head, auto_class
from zo_fed.models.loading import load_model
from zo_fed.participant.replica import Replica
from zo_fed.tasks.catalog import TASKS
from zo_fed.tasks.data import Data
from zo_fed.tasks.splits import validation_batches

ROWS = sentences(TASKS["demo"], "validation")[:12]
QUICK = {"device": "cpu", "threads": 1, "quiet": True, "iterations": 2, "train_batch_size": 6}
METHODS = {
    "rge": {"lr": 0.003},
    "fast": {"method": "fast", "num_pert": 4, "num_inputs": 8, "lr": 4},
    "lora": {"lora": True, "lr": 0.3},
}


def save(architecture, kind, folder="model", **settings):
    """With a tokenizer that frames a text as BERT's does."""
    words = tiny_tokenizer().backend_tokenizer
    words.post_processor = processors.TemplateProcessing(
        "</s> $A <unk>", "</s> $A <unk> $B:1 <unk>:1", [("</s>", 0), ("<unk>", 2)]
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (architecture == "bert")]
    special = {"bos_token": "</s>", "eos_token": "<unk>", "pad_token": "<pad>", "mask_token": "the"}
    PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=names, **special
    ).save_pretrained(folder)
    shrunk(architecture, kind, **settings).save_pretrained(folder)
    return folder


@pytest.fixture
def data():
    Path("data").mkdir()
    for split in ("train", "validation"):
        rows = (
            {"text": t.replace("the", "a"), "other": "good bad", "label": "ny"[n]} for t, n in ROWS
        )
        Path(f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"dataset": "custom", "data_dir": "data"}


def exported(run, kind):
    assert call("export", run.folder, "out") == 0
    assert run.evaluations[-1]["loss"] != pytest.approx(run.evaluations[0]["loss"], abs=2e-4)
    if Path("out/adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(auto_class(kind).from_pretrained("model"), "out")
    return auto_class(kind).from_pretrained("out")


def assert_scored(run, logits, labels):
    logits, labels = torch.stack(logits), torch.tensor(labels)
    assert run.evaluations[-1]["loss"] == pytest.approx(
        cross_entropy(logits, labels).item(), rel=4e-5
    )
    assert run.evaluations[-1]["accuracy"] == (logits.argmax(1) == labels).double().mean().item()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("roberta", "masked"),
        ("electra", "masked"),
        ("t5", "encoder-decoder"),
        ("bart", "encoder-decoder"),
        ("mixtral", "causal"),
    ],
)
def test_a_language_models_export_is_the_evaluators_model(architecture, kind, method, data):
    prompt = "{text} It was {mask} ." if kind == "masked" else "{text} It was"
    options = data | QUICK | METHODS[method] | {"prompt": prompt, "answers": "n=bad,y=good"}
    run = zo_fed.simulate(large_model=save(architecture, kind), **options)
    model, tokenizer, logits = exported(run, kind), AutoTokenizer.from_pretrained("out"), []
    for text, _ in ROWS:
        tokens = tokenizer(prompt.format(text=text.replace("the", "a"), mask="the")).input_ids
        inputs = {"input_ids": torch.tensor([tokens[:-1] if kind == "causal" else tokens])}
        if kind == "encoder-decoder":
            inputs["decoder_input_ids"] = torch.tensor([[2, 0]])
        at = tokens.index(tokenizer.mask_token_id) if kind == "masked" else -1
        logits.append(
            model(**inputs).logits[0, at, tokenizer.convert_tokens_to_ids(["bad", "good"])]
        )
    assert_scored(run, logits, [label for _, label in ROWS])


@pytest.mark.parametrize("method", [*METHODS, "fedavg"])
@pytest.mark.parametrize(("architecture", "saved_as"), [("bert", "masked"), ("gpt2", "causal")])
def test_a_new_head_classifies_pairs_of_texts(architecture, saved_as, method, data):
    options = data | QUICK | METHODS.get(method, {"method": method, "lr": 0.1})
    run = zo_fed.simulate(
        large_model=save(architecture, saved_as),
        model_kind="classifier",
        labels="n,y",
        prompt="{text}{sep}{other}",
        **options,
    )
    model, tokenizer = exported(run, "classifier"), AutoTokenizer.from_pretrained("out")
    assert model.config.id2label == {0: "n", 1: "y"}
    pairs = (
        tokenizer(text.replace("the", "a"), "good bad", return_tensors="pt") for text, _ in ROWS
    )
    assert_scored(run, [model(**pair).logits[0] for pair in pairs], [label for _, label in ROWS])


def test_a_checkpoints_head_is_kept_in_the_order_of_the_tasks_labels():
    save("distilbert", "classifier", id2label={0: "YES", 1: "MAYBE", 2: "NO"})
    own = load_model("model").classifier.weight

    def head(*labels, seed=0):
        return load_model("model", head=Head("auto", labels, seed)).classifier.weight

    assert head("no", "yes").equal(own[[2, 0]])
    assert head("1", "0", "2").equal(own[[1, 0, 2]])
    assert head("cat", "dog", "cow").equal(head("a", "b", "c"))
    assert not head("cat", "dog", "cow").equal(own)
    assert not head("cat", "dog").equal(head("cat", "dog", seed=1))


def test_an_encoder_decoder_model_learns_to_generate_and_its_export_stops_alike(data):
    options = data | QUICK | {"method": "fedadam", "iterations": 25, "lr": 0.3, "server_lr": 0.02}
    run = zo_fed.simulate(
        large_model=save("t5", "encoder-decoder"),
        prompt="{text}",
        label_column="other",
        max_new_tokens=5,
        **options,
    )
    assert [line["accuracy"] for line in run.evaluations] == [0, 1]
    model, tokenizer = exported(run, "encoder-decoder"), AutoTokenizer.from_pretrained("out")
    [tokens] = model.generate(
        **tokenizer("a film", return_tensors="pt"), decoder_input_ids=torch.tensor([[2, 0]])
    )
    assert tokenizer.convert_ids_to_tokens(tokens[2:]) == ["good", "bad", "<unk>"]


@pytest.mark.parametrize("case", ["gpt2", "llama"])
def test_a_prefix_starts_as_real_activations_and_peft_loads_it(case, capsys):
    options = QUICK | {"dataset": "demo", "eval_examples": 8, "lr": 3.0, "prefix_tokens": 3}
    run = zo_fed.simulate(large_model=save_tiny("model", case), **options)
    assert call("export", run.folder, "merged", "--merge") == 2
    assert "a prefix cannot be merged" in capsys.readouterr().err
    assert call("export", run.folder, "out") == 0
    base, spec = AutoModelForCausalLM.from_pretrained("model"), stored_spec(run.folder)
    [batch] = validation_batches(
        spec, Data(spec, None, AutoTokenizer.from_pretrained("model")).validation
    )

    def loss(model, before=()):
        rows = (torch.tensor([before + example.tokens]) for example in batch.examples)
        logits = [
            model(row, attention_mask=torch.ones_like(row)).logits[0, -1, list(batch.answers)]
            for row in rows
        ]
        return cross_entropy(
            torch.stack(logits), torch.tensor([e.targets[0] for e in batch.examples])
        ).item()

    drawn = tuple(oracles.key_at("365/prefix", n) % 600 for n in range(3))
    first, last = (line["loss"] for line in run.evaluations)
    assert first == pytest.approx(loss(base, drawn), abs=2e-5)
    assert last == pytest.approx(loss(peft.PeftModel.from_pretrained(base, "out")), abs=2e-5)
    assert abs(last - first) > 2e-4


@pytest.mark.parametrize(
    ("architecture", "kind", "options", "reason"),
    [
        ("bert", "masked", {"dataset": "custom"}, "only chooses among fixed labels"),
        ("bert", "masked", {"dataset": "copa"}, "only chooses among fixed labels"),
        ("bert", "masked", {"prompt": "{mask} {text} {mask}"}, "more than one"),
        ("bert", "masked", {"prefix_tokens": 2}, "is for causal models"),
        ("t5", "encoder-decoder", {"model_kind": "masked"}, '"t5" has no masked model'),
        ("mamba", "causal", {"prefix_tokens": 2}, '"mamba" does not have the same keys'),
        ("mamba", "causal", {"compile": True}, "is for the packed engine"),
    ],
)
def test_what_a_kind_cannot_do_is_refused_with_the_reason(architecture, kind, options, reason):
    with pytest.raises(InputError, match=reason):
        zo_fed.simulate(
            large_model=save(architecture, kind), **{"dataset": "demo"} | QUICK | options
        )


def save_image_model(architecture):
    settings = {"image_size": 16, "patch_size": 4, "num_hidden_layers": 3}
    if architecture == "resnet":
        settings = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    model = shrunk(architecture, "image", **settings)
    for name, buffer in model.named_buffers():
        buffer.add_(0.02 if "running" in name else 0)
    model.save_pretrained("model")
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained("model")
    return "model"


def write_pictures(splits=("train", "Val")):
    rng = np.random.default_rng(0)
    for split in splits:
        for number in range(12):
            (folder := Path("data", split, ["cat", "Dog"][number % 2])).mkdir(
                parents=True, exist_ok=True
            )
            pixels = rng.integers(0, 128 + 127 * (number % 2), (20, 14 + number, 3), np.uint8)
            image = Image.fromarray(pixels).convert("L" if number == 3 else "RGB")
            image.save(folder / f"{number}.{'JPG' if number % 3 else 'png'}")
            (folder / ".DS_Store").write_text("no image")


@pytest.mark.parametrize(
    ("architecture", "method"),
    [*(("vit", m) for m in METHODS), ("resnet", "rge"), ("resnet", "fast"), ("dinov2", "fast")],
)
def test_an_image_models_export_is_the_evaluators_model(architecture, method):
    write_pictures()
    options = {"dataset": "images", "data_dir": "data"} | QUICK | METHODS[method]
    run = zo_fed.simulate(large_model=save_image_model(architecture), **options)
    model, processor = exported(run, "image"), AutoImageProcessor.from_pretrained("out")
    files = sorted(Path("data/Val").glob("*/[0-9]*"))
    images = (processor(Image.open(file).convert("RGB"), return_tensors="pt") for file in files)
    labels = [model.config.label2id[file.parent.name] for file in files]
    assert_scored(run, [model(**image).logits[0] for image in images], labels)


def test_a_vision_transformers_probes_equal_autograd_at_its_class_token():
    write_pictures()
    spec = spec_of(dataset="images", labels="cat,dog", large_model=save_image_model("vit"))
    learner, batch = (
        Replica(spec, Hardware()).learner,
        Data(spec, Path("data"), None).training.batch([0, 7, 9]),
    )
    model, seen = load_model("model", head=Head("image", ["cat", "dog"], spec.seed)), {}
    # With at most one block above a probe, no patch can carry it back to the class token.
    names = [name for name in learner.trainable("upper-outputs") if ".0." not in name]
    layers = [
        LayerVectors(name, *(torch.randn(3, n) for n in model.get_parameter(name).shape))
        for name in names
    ]
    found = learner.factors(batch, LayerProbes(learner.weights, layers, 1e-2))
    for name in names:
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(
            lambda _, args, y, name=name: seen.update({name: y})
        )
    pixels = learner.preprocessor([pair[0]() for pair in batch.examples], return_tensors="pt")
    logits = model.requires_grad_()(**pixels).logits
    margins = (logits[:, 1] - logits[:, 0]) * torch.tensor(
        [1 - 2 * pair[1] for pair in batch.examples]
    )
    np.testing.assert_allclose(found.margins, margins.detach(), atol=1e-5)
    assert len(layers) == 5
    for layer, own in zip(layers, found.layers, strict=True):
        [slope] = torch.autograd.grad(margins.sum(), seen[layer.name], retain_graph=True)
        expected = (slope if slope.dim() == 2 else slope[:, 0]) @ layer.outputs.T
        np.testing.assert_allclose(own.slopes, expected, atol=0.05 * expected.abs().max())


def test_a_pretrained_model_takes_the_small_image_sets_too_over_grpc(start):
    write_idx("t10k", 30)
    options = [
        "--dataset=mnist",
        "--data-dir=data",
        "--num-clients=1",
        "--iterations=2",
        "--method=fast",
        "--device=cpu",
    ]
    options += [f"--large-model={save_image_model('vit')}"]
    launched = start("run", *options, "--output-dir=run")
    assert call("simulate", *options, "--output-dir=simulated") == 0
    assert "runs on the general engine" in finish(launched)
    assert losses("run") == pytest.approx(losses("simulated"), abs=1e-3)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("train/cat/broken.jpg", "cannot read the image .*broken.jpg"),
        ("train/loose.png", "has no class"),
        ("Val/cow/1.png", '"cow" is not one of cat, Dog'),
    ],
)
def test_a_faulty_image_folder_is_refused_with_the_file(file, reason):
    write_pictures()
    Path("data", file).parent.mkdir(exist_ok=True)
    Path("data", file).write_text("no image")
    with pytest.raises(InputError, match=reason):
        zo_fed.simulate(
            dataset="images", data_dir="data", large_model=save_image_model("vit"), **QUICK
        )


def test_a_folder_with_only_a_sentencepiece_model_and_pickled_weights_trains():
    shrunk("llama").config.save_pretrained("model")
    torch.save(shrunk("llama").half().state_dict(), "model/pytorch_model.bin")
    texts = [text for text, _ in sentences(TASKS["demo"], "train")]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=(file := io.BytesIO()),
        vocab_size=500,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    Path("model/tokenizer.model").write_bytes(file.getvalue())
    run = zo_fed.simulate(large_model="model", dataset="demo", lr=0.003, max_length=60, **QUICK)
    exported(run, "causal")
    pieces = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    assert AutoTokenizer.from_pretrained("out")(
        texts[0], add_special_tokens=False
    ).input_ids == pieces.encode(texts[0])


def test_pickled_weights_cannot_run_code():
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("touched").resolve(),)

    shrunk("llama").config.save_pretrained("model")
    torch.save({"weight": Touch()}, "model/pytorch_model.bin")
    with pytest.raises(InputError, match="does not load"):
        load_model("model")
    assert not Path("touched").exists()


@pytest.mark.parametrize("source", ["first", "adapter"])
def test_a_finished_run_or_its_adapter_starts_a_new_run(source, tiny):
    options = QUICK | {"dataset": "demo", "eval_examples": 16}
    first = zo_fed.simulate(large_model=tiny, lora=True, lr=0.3, output_dir="first", **options)
    assert call("export", "first", "adapter") == 0
    for _ in range(2):  # the second time, it is finished already
        second = zo_fed.simulate(large_model=source, lr=0.001, output_dir="second", **options)
    before, after = (line["loss"] for line in first.evaluations)
    assert second.evaluations[0]["loss"] == pytest.approx(after, abs=1e-5) != before
    Path("first").rename("moved")
    assert call("export", "second", "out") == 0
    assert (
        call(
            "simulate",
            "--large-model=out",
            "--dataset=demo",
            "--eval-examples=16",
            "--iterations=0",
            "--output-dir=third",
        )
        == 0
    )
    assert lines("third", "eval")[0]["loss"] == pytest.approx(
        second.evaluations[-1]["loss"], abs=1e-5
    )
