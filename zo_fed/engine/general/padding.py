"""Lay text out as a model's stock forward takes it, and read only the logits that matter."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from zo_fed.engine.general.factored import margins_of
from zo_fed.engine.general.shell import Placeholder, cursor
from zo_fed.tasks.batches import Answers, Example, pooling_of
from zo_fed.tasks.options import Kind

# One more pass costs about as much as this many tokens, in reading and perturbing the weights.
_TOKENS_A_PASS = 64


@dataclass(frozen=True)
class Layout:
    kind: Kind
    device: torch.device
    pad: int = 0
    # The special tokens around a text.
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    # What an encoder-decoder model's answer begins with.
    decoder_start: tuple[int, ...] = ()

    def padded(self, rows: Iterable[Sequence[int]], side: str = "right") -> tuple[Tensor, Tensor]:
        """The tokens, and the mask of the real ones."""
        tokens = pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(self.device)
        return tokens.where(tokens >= 0, self.pad), (tokens >= 0).long()


class Padded:
    """Some examples, with padding on the right, where it moves no token's position."""

    def __init__(
        self, examples: Sequence[Example], answers: Answers | None, layout: Layout
    ) -> None:
        def tensor(values: object) -> Tensor:
            return torch.tensor(values, device=layout.device)

        self._kind, self._count = layout.kind, len(examples)
        self.encoded: Any = None  # the encoder's output, if every pass may use the same
        if layout.kind == "encoder-decoder":
            distinct = sorted({example.prompt for example in examples}, key=lambda p: (-len(p), p))
            prompts = {prompt: number for number, prompt in enumerate(distinct)}
            self._prompts, lengths = layout.padded(distinct), list(map(len, distinct))
            # The encoder runs them in groups of like length, and the decoder all at once.
            self._groups = [
                (slice(g[0], g[-1] + 1), lengths[g[0]]) for g in groups_of(lengths, math.inf)
            ]
            self._prompt_of = tensor([prompts[example.prompt] for example in examples])
            examples = [
                Example(layout.decoder_start + e.tokens[len(e.prompt) :], e.targets)
                for e in examples
            ]
        self._tokens, self._mask = layout.padded(example.tokens for example in examples)
        self._segments = {}
        if any(example.second for example in examples):
            self._segments["token_type_ids"] = (
                layout.padded(e.segments for e in examples)[0] * self._mask
            )
        width, self.real = self._tokens.shape[1], self._mask.flatten().bool()
        self.reads = tensor([n * width + at for n, e in enumerate(examples) for at in e.reads])
        self._targets = tensor([target for example in examples for target in example.targets])
        tokens, pooling = pooling_of(answers) if answers else (None, None)
        self._answers = None if tokens is None else tensor(tokens)
        self._pooling = None if pooling is None else tensor(pooling)

    def keep(self, reads: Sequence[int]) -> None:
        self.reads, self._targets = self.reads[list(reads)], self._targets[list(reads)]

    def outcomes(self, model: Any) -> Tensor:
        """Each example's mean loss, and its likeliest answer: `[2, examples]`."""
        logits, owners = self.logits(model), self.reads // self._tokens.shape[1]
        losses = cross_entropy(logits, self._targets, reduction="none")
        by_read = torch.stack(
            [losses, losses if self._answers is None else logits.argmax(1).float()]
        )
        sums = by_read.new_zeros(2, self._count).index_add(1, owners, by_read)
        return sums / owners.bincount(minlength=self._count)

    def margins(self, model: Any) -> Tensor:
        return margins_of(self.logits(model), self._targets)

    def encode(self, model: Any) -> Any:
        (tokens, mask), states = self._prompts, []
        for rows, width in self._groups:
            output = model.get_encoder()(
                input_ids=tokens[rows, :width], attention_mask=mask[rows, :width]
            )
            states.append(pad(output.last_hidden_state, (0, 0, 0, tokens.shape[1] - width)))
        output.last_hidden_state = torch.cat(states)[self._prompt_of]
        return output

    def logits(self, model: Any, narrow: bool = True) -> Tensor:
        """`[reads, answers or vocabulary]`. To `narrow` is to have the head compute no others."""
        inputs = {"input_ids": self._tokens, "attention_mask": self._mask, **self._segments}
        if self._kind == "encoder-decoder":
            inputs = {
                "encoder_outputs": self.encoded or self.encode(model),
                "attention_mask": self._prompts[1][self._prompt_of],
                "decoder_input_ids": self._tokens,
            }
        if self._kind == "classifier":
            classes: Tensor = model(**inputs).logits
            return classes
        head, narrowed = model.get_output_embeddings(), []

        def only_reads(_: object, args: tuple[Tensor]) -> Tensor:
            narrowed.append(head)
            if self._answers is not None and isinstance(head.weight, Placeholder):
                cursor.reading.outputs[head.weight.key] = self._answers
            return args[0].flatten(0, 1)[self.reads][None]

        with ExitStack() as stack:
            if narrow and isinstance(head, torch.nn.Linear):
                stack.enter_context(head.register_forward_pre_hook(only_reads))
            caching = {} if self._kind == "masked" else {"use_cache": False}
            logits: Tensor = model(**inputs, **caching).logits.flatten(0, 1)
        logits = logits if narrowed else logits[self.reads]
        logits = logits if self._answers is None else logits[:, self._answers]
        return logits if self._pooling is None else logits @ self._pooling.T


def groups_of(lengths: Sequence[int], most_tokens: float, cost: int = 1) -> list[list[int]]:
    """The examples' numbers, longest first. A group ends once its padding would cost a pass.

    Where a padded token costs less than a real one, a pass has that much more `cost`.
    """
    groups: list[list[int]] = []
    width = padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padding += width - lengths[index]
        if (
            not groups
            or padding > cost * _TOKENS_A_PASS
            or (len(groups[-1]) + 1) * width > most_tokens
        ):
            groups.append([])
            width, padding = lengths[index], 0
        groups[-1].append(index)
    return groups
