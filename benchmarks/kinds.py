"""python -m benchmarks.kinds --data-root DIR [--only PART ...]

The tables of docs/models.md: each kind of model's speed, RoBERTa with few shots, and CIFAR-10.
DIR has the folders sst2, trec and cifar10. It takes about 20 minutes on two cores.
"""

import argparse
import tempfile
from itertools import count
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.bounds import best_rate, seconds
from benchmarks.runs import machine, print_header, print_row, train
from benchmarks.specs import spec_of
from zo_fed.engine.hardware import Hardware
from zo_fed.models.learner import new_learner
from zo_fed.tasks.shares import Shares
from zo_fed.tasks.splits import validation_batches

ROBERTA, VIT = "FacebookAI/roberta-base", "google/vit-base-patch16-224"
KINDS = {
    "GPT-2, on the general engine": {"large_model": "openai-community/gpt2", "engine": "general"},
    "RoBERTa-base, masked": {"large_model": ROBERTA},
    "RoBERTa-base, classifier": {"large_model": ROBERTA, "model_kind": "classifier"},
    "Flan-T5-small": {"large_model": "google/flan-t5-small"},
    "ViT-base, batch 2": {"large_model": VIT, "dataset": "cifar10", "train_batch_size": 2},
}
FEW_SHOTS = {"RGE": {"iterations": 60}, "`fast`": {"method": "fast", "iterations": 40}}
SIXTEEN = {"large_model": ROBERTA, "shots": 16, "num_clients": 1, "max_length": 128}


def stock_inputs(learner, batch) -> tuple[dict, list[int]]:
    """Padded to the longest, with each example's real tokens."""
    if learner.kind == "image":
        inputs = learner.preprocessor([pair[0]() for pair in batch.examples], return_tensors="pt")
        config = learner.model.config
        return dict(inputs), [(config.image_size // config.patch_size) ** 2 + 1] * len(batch)
    tokens = pad_sequence([torch.tensor(e.tokens) for e in batch.examples], True, -1)
    inputs = {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long()}
    if learner.kind == "encoder-decoder":
        inputs["decoder_input_ids"] = torch.zeros(len(tokens), 1, dtype=torch.long)
    return inputs, [len(example.tokens) for example in batch.examples]


def multiply_adds(model, lengths: list[int]) -> int:
    """Of the blocks' linear layers. A decoder that chooses has one token for each example."""
    total = 0
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, nn.Linear | transformers.pytorch_utils.Conv1D)
        if is_linear and any(part.isdigit() for part in name.split(".")):
            of_prompt = name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
            answers = name.startswith("decoder.") and not of_prompt
            total += layer.weight.numel() * (len(lengths) if answers else sum(lengths))
    return total


@torch.no_grad()
def textbook_round(model, inputs: dict, directions: int) -> float:
    """Two clients, from one timed forward and one timed pass of noise, as in bounds.py."""
    forward = seconds(lambda: model(**inputs))
    noise = seconds(lambda: [w.add_(torch.randn_like(w), alpha=1e-9) for w in model.parameters()])
    return 2 * ((directions + 1) * forward + 3 * directions * noise)


def speed(root: Path, folders) -> None:
    print_header("Model", "Textbook", "Floor", "`run`: round, of floor, speed-up", "`simulate`")
    for name, own in KINDS.items():
        options = {"dataset": "sst2", "iterations": 4, "lr": 1e-7, "eval_iterations": 0} | own
        spec = spec_of(**{key: options[key] for key in options if key != "engine"})
        learner, data = new_learner(spec, Hardware(), False), root / spec.dataset
        shares = Shares(spec, data, learner.tokenizer, learner.kind)
        runs = [train(way, next(folders), data_dir=data, **options) for way in ("run", "simulate")]
        batches = [
            stock_inputs(learner, shares.batch(line["round"], client, 0))
            for line in runs[0].rounds
            for client in line["clients"]
        ]
        model, directions = learner.model, spec.method_options.num_pert
        work = multiply_adds(model, [length for _, lengths in batches for length in lengths])
        floor = work * (directions + 1) / spec.iterations / best_rate(model.config.hidden_size)
        textbook = textbook_round(model, batches[0][0], directions)
        rounds = (run.seconds_a_round for run in runs)
        cells = (f"{s:.3g} s, {floor / s:.0%}, {textbook / s:.1f}x" for s in rounds)
        print_row(name, f"{textbook:.3g} s", f"{floor:.3g} s", *cells)


def backpropagation(task: str, data: Path) -> dict:
    """On the same shots: AdamW at 1e-5, for 100 steps of 8 examples, as is usual for RoBERTa."""
    spec = spec_of(dataset=task, train_batch_size=8, **SIXTEEN)
    learner = new_learner(spec, Hardware(), False)
    shares = Shares(spec, data, learner.tokenizer, learner.kind)
    optimizer = torch.optim.AdamW(learner.model.requires_grad_().parameters(), 1e-5, fused=True)
    for step in range(100):
        learner.stock_loss(learner.model, shares.batch(step, 0, 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return learner.score(validation_batches(spec, shares.data(data).validation)).metrics


def shots(root: Path, folders) -> None:
    print_header("Task", "Zero-shot", *FEW_SHOTS, "Backpropagation")
    common = SIXTEEN | {"train_batch_size": 32, "eval_iterations": 1000}
    for task in ("sst2", "trec"):
        runs = [
            train("simulate", next(folders), dataset=task, data_dir=root / task, **common | options)
            for options in FEW_SHOTS.values()
        ]
        scores = [runs[0].scores[0], *(run.scores[-1] for run in runs)]
        scores.append(backpropagation(task, root / task))
        print_row(task, *(f"{score['accuracy']:.1%}" for score in scores))


def cifar(root: Path, folders) -> None:
    print_header("Model", "Rounds", "Forward passes", "Accuracy before", "Accuracy after")
    pretrained = {"large_model": VIT, "method": "fast", "model_dtype": "bfloat16"}
    cases = {
        "ViT-base, `fast`": pretrained
        | {"iterations": 20, "train_batch_size": 32, "eval_examples": 500},
        "The small network, RGE": {"iterations": 1000},
    }
    for name, options in cases.items():
        data = {"dataset": "cifar10", "data_dir": root / "cifar10", "eval_iterations": 10**6}
        run = train("simulate", next(folders), **data | options)
        accuracies = (f"{score['accuracy']:.1%}" for score in run.scores)
        print_row(name, len(run.rounds), f"{run.rounds[-1]['forward_passes']:,}", *accuracies)


PARTS = {"speed": speed, "shots": shots, "cifar": cifar}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    print(machine("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in count())
        for part in arguments.only:
            PARTS[part](arguments.data_root, folders)


if __name__ == "__main__":
    main()
