"""Ordinary fine-tuning on a task of the suite, with stock Transformers and all data in one place.

AdamW trains every weight but the token embeddings, at 2e-4 with a warm-up and a linear decay. A
classifier gets a trained head, which starts from the mean embedding of each answer's tokens.
"""

import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from benchmarks.suite_tasks import SUITE, answers_of, rows_of, unrelated_loss

# The tokens of the input, and the targets at its last positions.
Example = tuple[list[int], list[int]]
# Sorted by length and run this many at a time, a batch has little padding.
TOGETHER = 8


class FineTuning:
    def __init__(self, model: str, data: Path, name: str) -> None:
        self.data, self.name, self.task = data, name, SUITE[name]
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self.model.get_input_embeddings().requires_grad_(False)
        self.head = self.model.get_output_embeddings().weight.detach()
        self.trained = [p for p in self.model.base_model.parameters() if p.requires_grad]
        self.labels = list(answers := answers_of(data, name))
        if answers:
            rows = [self.head[self.tokens(answer)].mean(0) for answer in answers.values()]
            self.head = torch.stack(rows).requires_grad_()
            self.trained.append(self.head)

    def tokens(self, answer: str) -> list[int]:
        return self.tokenizer(f" {answer}", add_special_tokens=False).input_ids

    def example(self, row: dict[str, str]) -> Example:
        prompt = self.tokenizer(self.task.prompt.format_map(row)).input_ids
        if self.labels:
            return prompt, [self.labels.index(row[self.task.column])]
        answer = self.tokens(row[self.task.column])
        return prompt + answer, [*answer, self.tokenizer.eos_token_id]

    def losses_and_hits(self, examples: list[Example]) -> tuple[Tensor, Tensor]:
        ordered, losses, hits = sorted(examples, key=lambda example: len(example[0])), [], []
        for first in range(0, len(ordered), TOGETHER):
            inputs, targets = zip(*ordered[first : first + TOGETHER], strict=True)
            padded = pad_sequence(list(map(torch.tensor, inputs)), batch_first=True)
            states = self.model.base_model(padded, use_cache=False).last_hidden_state
            counts = list(map(len, targets))
            read = [states[n, : len(inputs[n])][-count:] for n, count in enumerate(counts)]
            logits = torch.cat(read) @ self.head.T
            wanted = torch.tensor([token for own in targets for token in own])
            each = cross_entropy(logits, wanted, reduction="none")
            losses += [own.mean() for own in each.split(counts)]
            hits += [own.all() for own in (logits.argmax(1) == wanted).split(counts)]
        return torch.stack(losses), torch.stack(hits)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        rows = rows_of(self.data, self.name, "validation")
        losses, hits = self.losses_and_hits([self.example(row) for row in rows])
        return {"loss": losses.mean().item(), "accuracy": hits.double().mean().item()}

    def scores(self) -> dict[str, float]:
        return self.validate() | {
            "unrelated": unrelated_loss(self.model, self.tokenizer, self.data)
        }

    def train(self, seed: int = 0) -> float:
        """Returns the seconds that the steps took."""
        return sum(self.steps(self.task.examples, seed))

    def steps(self, count: int, seed: int = 0) -> Iterator[float]:
        """Train on that many examples, and give the seconds of each step as it ends."""
        rows, shuffler, chosen = rows_of(self.data, self.name, "train"), random.Random(seed), []
        while lacking := count - len(chosen):
            chosen += shuffler.sample(rows, min(lacking, len(rows)))
        examples, size = [self.example(row) for row in chosen], 32 if self.labels else 16
        steps = len(examples) // size
        optimizer = torch.optim.AdamW(self.trained, lr=2e-4, fused=True)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        for step in range(steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            self.losses_and_hits(examples[step * size : (step + 1) * size])[0].mean().backward()
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
            optimizer.step()
            schedule.step()
            yield time.perf_counter() - start


def backpropagation(model: str, data: Path, name: str) -> dict:
    tuning = FineTuning(model, data, name)
    return {"before": tuning.scores(), "seconds": tuning.train(), "after": tuning.scores()}
