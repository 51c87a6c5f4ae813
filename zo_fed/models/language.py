"""A language model with its task. Its objective turns what the engine finds into losses."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zo_fed.engine.architectures import can_pack, longest_prompt
from zo_fed.engine.decoding import Ending
from zo_fed.engine.forward import Engine
from zo_fed.engine.general.padding import Layout, Padded
from zo_fed.engine.general.text import GeneralEngine
from zo_fed.engine.hardware import Hardware
from zo_fed.engine.overlay import LayerProbes, Probes
from zo_fed.errors import InputError
from zo_fed.models.options import ModelOptions
from zo_fed.models.pretrained import Pretrained
from zo_fed.models.scored import Scored
from zo_fed.objectives.choice import Choice
from zo_fed.objectives.likelihood import Likelihood
from zo_fed.objectives.objective import Objective
from zo_fed.objectives.reward import Metric, UserReward
from zo_fed.tasks.batches import Batch, Question, pooling_of
from zo_fed.tasks.custom import check_kind
from zo_fed.tasks.prompts import frame_of
from zo_fed.tasks.task import TextTask
from zo_fed.zo.factors import Factors
from zo_fed.zo.terms import Array


class LanguageLearner(Pretrained):
    def __init__(
        self, task: TextTask, options: ModelOptions, hardware: Hardware, private: bool
    ) -> None:
        super().__init__(options, hardware, list(task.answers))
        check_kind(task, options, self.kind)
        self._task, self._hardware, self._private = task, hardware, private
        self.tokenizer, config = self.preprocessor, self.model.config
        if task.answers or task.one_line:  # it has no chats
            del self.pins["chat_template"]
        self._own_limit = self.tokenizer.model_max_length
        limit = longest_prompt(config) - (options.prefix_tokens or 0)
        if self.kind == "masked" or (self.kind == "classifier" and self.tokenizer.mask_token):
            limit = min(limit, self._own_limit)  # many reserve positions that their config counts
        self.tokenizer.model_max_length = limit
        if (options.max_length or 0) > limit:
            raise InputError(
                f"--max-length={options.max_length} is over the model's {limit} positions"
            )
        self._layout = self._new_layout()
        self._objective: Objective = (Choice if task.answers else Likelihood)(task, self)
        if options.reward:
            self._objective = UserReward(self._objective, options.reward, list(task.answers))
        elif options.objective == "metric":
            self._objective = Metric(self._objective)
        self.headline = self._objective.headline

    @cached_property
    def engine(self) -> Engine | GeneralEngine:
        """Once a packed one exists, `model` runs through it alone."""
        model, hardware = self.model, self._hardware
        if hardware.packs and can_pack(model.config, self.kind) and not self._options.prefix_tokens:
            return Engine(model, self.weights, hardware, self._private)
        if hardware.compile:
            raise InputError("--compile is for the packed engine, which does not run this model")
        return GeneralEngine(model, self.weights, hardware, self._layout, self._private)

    def start_engine(self) -> str:
        return self.engine.name

    def losses(self, batch: Batch, probes: Probes) -> Array:
        """Each question's loss at each probe: `[probes, questions]`."""
        return self._objective.losses(batch, probes)

    def passes(self, batch: Batch, probes: Probes) -> float:
        return self.engine.passes(batch, probes)

    def factors(self, batch: Batch, probes: LayerProbes) -> Factors:
        return self.with_logits_size(self._objective.factors(batch, probes), probes)

    def score(self, batches: Iterable[Batch]) -> Scored:
        """Each question's loss at w, and the task's metrics."""
        losses: list[Array] = []
        questions: list[Question] = []
        predictions: list[int | str] = []
        for batch in batches:
            own, predicted = self._objective.judge(batch)
            losses.append(own)
            questions += batch.questions
            predictions += predicted
        classes = None
        if self.labels and not self._options.reward:
            classes = np.array([[question.label for question in questions], predictions])
        metrics = self._objective.metrics(questions, predictions)
        return Scored(np.concatenate(losses), metrics, classes)

    def probabilities(self, batch: Batch) -> Array:
        """Of each label, as `[questions, labels]`."""
        return Choice(self._task, self).probabilities(batch)

    def stock_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The batch's mean loss through Transformers' own forward, for backpropagation."""
        self._check_tokens(batch)
        losses = Padded(batch.examples, batch.answers, self._layout).outcomes(model)[0]
        return self._objective.differentiable(batch, losses)

    def finished(self, dtype: torch.dtype, merge: bool) -> Any:
        self.tokenizer.model_max_length = self._own_limit
        if not self._task.answers:  # so that stock `generate` stops where scoring did
            self.model.generation_config.eos_token_id = self._end_tokens
        return super().finished(dtype, merge)

    def save(self, folder: Path, dtype: torch.dtype, merge: bool) -> None:
        super().save(folder, dtype, merge)
        if not self._task.answers:  # PEFT writes none
            self.model.generation_config.to_json_file(folder / "generation_config.json")

    def outcomes(self, batch: Batch, probes: Probes | None) -> Array:
        self._check_tokens(batch)
        return self.engine.outcomes(batch, probes)

    def answer_logits(self, batch: Batch) -> Array:
        self._check_tokens(batch)
        return self.engine.answer_logits(batch)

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

    def _new_layout(self) -> Layout:
        tokenizer, config, decoder_start = self.tokenizer, self.model.config, []
        frame, text_config = frame_of(tokenizer, self.kind), config.get_text_config()
        pads = (
            getattr(text_config, "pad_token_id", None),
            tokenizer.pad_token_id,
            tokenizer.eos_token_id,
        )
        pad: Any = next((token for token in pads if token in range(text_config.vocab_size)), 0)
        if self.kind == "classifier":  # by which a decoder finds each text's last token
            text_config.pad_token_id, tokenizer.pad_token_id = pad, pad
        if self.kind == "encoder-decoder":
            first = self.model.generation_config.decoder_start_token_id
            decoder_start = [pad if first is None else first, *frame.start]
        return Layout(
            self.kind, self._hardware.device, pad, frame.start, frame.end, tuple(decoder_start)
        )

    def _check_tokens(self, batch: Batch) -> None:
        """A tokenizer may have tokens that its model lacks, which is harmless until one is used."""
        used = [max(example.tokens + example.targets) for example in batch.examples]
        used += pooling_of(batch.answers)[0] if batch.answers else []
        token, size = max(used), self.model.config.get_text_config().vocab_size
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
        if self.kind == "encoder-decoder":
            return [tokenizer.eos_token_id]
        ends = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
        ends -= {tokenizer.unk_token_id} - {tokenizer.eos_token_id}
        if self._task.one_line:
            texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
            ends |= {token for token, text in enumerate(texts) if "\n" in text}
        return sorted(ends, key=lambda token: (token != tokenizer.eos_token_id, token))
