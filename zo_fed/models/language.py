"""A language model with its task. Its objective turns what the engine finds into losses."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from zo_fed.engine.architectures import longest_prompt
from zo_fed.engine.decoding import Ending
from zo_fed.engine.forward import Engine
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import LayerProbes, Probes
from zo_fed.engine.weights import Weights
from zo_fed.errors import InputError
from zo_fed.models import lora, trainable
from zo_fed.models.adapter import as_adapter
from zo_fed.models.loading import load_model, load_tokenizer
from zo_fed.models.options import ModelOptions
from zo_fed.models.pins import pins, short_digest
from zo_fed.objectives.choice import Choice
from zo_fed.objectives.likelihood import Likelihood
from zo_fed.objectives.objective import Objective
from zo_fed.objectives.reward import Metric, UserReward
from zo_fed.tasks.batches import Batch, Question, pooling_of
from zo_fed.tasks.task import TextTask
from zo_fed.zo.factors import Factors
from zo_fed.zo.terms import Array


class LanguageLearner:
    def __init__(
        self, task: TextTask, options: ModelOptions, hardware: Hardware, private: bool
    ) -> None:
        self._task, self._options, self._hardware = task, options, hardware
        self._private = private
        self.model = load_model(options.large_model, hardware)
        self.tokenizer = load_tokenizer(options.large_model)
        self.pins = pins(self.model, self.tokenizer)
        self._base_had_adapter = lora.has_adapter(self.model)
        # Release 0.1 trained such a model unmerged, so its directions follow other names. Its runs
        # are known by their fingerprint, and a run on the merged model gets another.
        if self._base_had_adapter and options.fingerprint != self.pins["weights"]:
            lora.merge_adapters(self.model.float())
            self.pins["weights"] = short_digest(f"merged {self.pins['weights']}")
        if task.answers or task.one_line:  # it has no chats
            del self.pins["chat_template"]
        self._own_limit = self.tokenizer.model_max_length
        self.tokenizer.model_max_length = limit = longest_prompt(self.model.config)
        if (options.max_length or 0) > limit:
            raise InputError(
                f"--max-length={options.max_length} is over the model's {limit} positions"
            )
        self._adapted = lora.adapt(self.model, options) if options.lora else None
        self.weights = Weights(self.model, hardware)
        self._objective: Objective = (Choice if task.answers else Likelihood)(task, self)
        if options.reward:
            self._objective = UserReward(self._objective, options.reward, list(task.answers))
        elif options.objective == "metric":
            self._objective = Metric(self._objective)
        self.headline = self._objective.headline

    def trainable(self, default: str = "") -> dict[str, Tensor]:
        return trainable.of_language_model(self.model, self._options, default)

    @cached_property
    def engine(self) -> Engine:
        """Once this exists, `model` runs through it alone."""
        return Engine(self.model, self.weights, self._hardware, self._private)

    def losses(self, batch: Batch, probes: Probes) -> Array:
        """Each question's loss at each probe: `[probes, questions]`."""
        return self._objective.losses(batch, probes)

    def passes(self, batch: Batch, probes: Probes) -> float:
        return self.engine.passes(batch, probes)

    def factors(self, batch: Batch, probes: LayerProbes) -> Factors:
        return self._objective.factors(batch, probes)

    def score(self, batches: Iterable[Batch]) -> tuple[Array, dict[str, float]]:
        """Each question's loss at w, and the task's metrics."""
        losses: list[Array] = []
        questions: list[Question] = []
        predictions: list[int | str] = []
        for batch in batches:
            own, predicted = self._objective.judge(batch)
            losses.append(own)
            questions += batch.questions
            predictions += predicted
        return np.concatenate(losses), self._objective.metrics(questions, predictions)

    def stock_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The batch's mean loss through Transformers' own forward, for backpropagation."""

        def left_padded(rows: Iterable[Sequence[int]]) -> Tensor:
            padded = pad_sequence([torch.tensor(row) for row in rows], True, -1, "left")
            return padded.to(self._hardware.device)

        self._check_tokens(batch)
        tokens = left_padded(example.tokens for example in batch.examples)
        targets = left_padded(example.targets for example in batch.examples)
        logits = model(
            input_ids=tokens.clamp(min=0),
            attention_mask=(tokens >= 0).long(),
            position_ids=((tokens >= 0).cumsum(1) - 1).clamp(min=0),
            logits_to_keep=targets.shape[1],
            use_cache=False,
        ).logits
        if batch.answers:
            answers, pooling = pooling_of(batch.answers)
            logits = logits[..., answers]
            logits = logits if pooling is None else logits @ logits.new_tensor(pooling).T
        losses = cross_entropy(logits.mT, targets, ignore_index=-1, reduction="none").sum(1)
        return self._objective.differentiable(batch, losses / (targets >= 0).sum(1))

    def become_adapter(self) -> None:
        """For `finished`: put the base model back, with an adapter that makes up the difference."""
        if self._base_had_adapter:
            raise InputError("--adapter: it would replace the one that the base model already has")
        if not self._adapted:
            self.model = load_model(self._options.large_model)
            self._adapted = as_adapter(self.model, self.weights.exact)

    def finished(self, dtype: torch.dtype, merge: bool) -> Any:
        """The model for use outside: a PEFT model if it has an adapter, unless that is merged."""
        self.tokenizer.model_max_length = self._own_limit
        if not self._task.answers:  # so that stock `generate` stops where scoring did
            self.model.generation_config.eos_token_id = self._end_tokens
        if self._base_had_adapter:  # a new adapter would replace that one when it is loaded
            return lora.merge_adapters(self.model).to(dtype)
        model: Any = self._adapted or self.model
        return (model.merge_and_unload() if self._adapted and merge else model).to(dtype)

    def save(self, folder: Path, dtype: torch.dtype, merge: bool) -> None:
        model = self.finished(dtype, merge)
        # Otherwise PEFT asks the Hub whether the vocabulary has grown.
        options = {"save_embedding_layers": False} if model is self._adapted else {}
        model.save_pretrained(str(folder), **options)
        self.tokenizer.save_pretrained(folder)
        if model is self._adapted and not self._task.answers:  # PEFT writes none
            self.model.generation_config.to_json_file(folder / "generation_config.json")

    def outcomes(self, batch: Batch, probes: Probes | None) -> Array:
        self._check_tokens(batch)
        return self.engine.outcomes(batch, probes)

    def factors_at(self, batch: Batch, probes: LayerProbes, reads: Sequence[int]) -> Factors:
        self._check_tokens(batch)
        return self.engine.factors(batch, probes, reads)

    def generate(self, batch: Batch, probes: Probes | None) -> list[list[str]]:
        """Greedy continuations, `[probes, questions]`."""
        self._check_tokens(batch)
        prompts = [example.prompt for example in batch.examples]
        texts = [
            self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
            for tokens in self.engine.decode(prompts, probes, self._ending)
        ]
        if self._task.one_line:
            texts = [[text.partition("\n")[0] for text in row] for row in texts]
        return [[text.strip() for text in row] for row in texts]

    def _check_tokens(self, batch: Batch) -> None:
        """A tokenizer may have tokens that its model lacks, which is harmless until one is used."""
        used = [max(example.tokens + example.targets) for example in batch.examples]
        used += pooling_of(batch.answers)[0] if batch.answers else []
        token, size = max(used), self.model.config.vocab_size
        if token >= size:
            raise InputError(
                f"--large-model: the data, prompt or chat template uses the token "
                f"{self.tokenizer.decode([token])!r}, number {token}, but the model has embeddings "
                f"for only {size}; avoid that token, or use the model's own tokenizer"
            )

    @cached_property
    def _ending(self) -> Ending:
        return Ending(set(self._end_tokens).__contains__, self._options.max_new_tokens)

    @cached_property
    def _end_tokens(self) -> list[int]:
        """The end token is first, since `generate` pads with the first if it has no other."""
        tokenizer = self.tokenizer
        ends = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        ends -= {tokenizer.unk_token_id} - {tokenizer.eos_token_id}
        if self._task.one_line:
            texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
            ends |= {token for token, text in enumerate(texts) if "\n" in text}
        return sorted(ends, key=lambda token: (token != tokenizer.eos_token_id, token))
