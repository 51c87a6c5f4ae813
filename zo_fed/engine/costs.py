"""What passes cost, in memory and in multiply-adds."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch
from transformers import PreTrainedConfig

from zo_fed.engine.micro_batches import Sizes
from zo_fed.engine.overlay import LayerProbes
from zo_fed.engine.packing import Pack
from zo_fed.engine.products import Product
from zo_fed.engine.weights import Weights
from zo_fed.tasks.batches import Batch


class Costs:
    def __init__(
        self, config: PreTrainedConfig, products: Sequence[Product], weights: Weights
    ) -> None:
        self._config = config
        shapes = [torch.Size(weights.shapes[product.weight]) for product in products]
        self._products = [(p, shape.numel()) for p, shape in zip(products, shapes, strict=True)]
        # Two of the widest activations and several narrow ones, in float32.
        self._per_token: int = 4 * (2 * max(map(max, shapes)) + 6 * config.hidden_size)
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        # Bytes of one token's keys and values.
        self.remembered: int = (
            8 * config.num_hidden_layers * width * getattr(config, "num_key_value_heads", heads)
        )
        self._largest = max(shape.numel() for shape in shapes)

    def sizes(self, batch: Batch, copies_weights: bool) -> Sizes:
        """Bytes at the peak of a pass."""
        examples = [
            len(example.tokens) * (self._per_token + 4 * len(example.tokens))
            + 8 * self._logits(batch) * len(example.targets)
            for example in batch.examples
        ]
        tokens = sum(len(example.tokens) for example in batch.examples)
        # A probe's own copy of a weight is made in float32, then rounded.
        return Sizes(examples, 6 * self._largest * copies_weights, tokens)

    def kept_sizes(self, batch: Batch) -> Sizes:
        """The same for a pass that keeps its keys and values."""
        sizes, examples = self.sizes(batch, False), batch.examples
        kept = (self.remembered * len(example.tokens) for example in examples)
        return replace(sizes, examples=list(map(operator.add, sizes.examples, kept)))

    def probe_size(self, pack: Pack) -> int:
        """Bytes of one factored probe of a pack's counted reads."""
        heads: int = self._config.num_attention_heads
        scores = 12 * heads * pack.contexts.shape[1] * len(pack.reads)
        return len(pack.counted) * self._per_token + scores

    def passes(self, batch: Batch, probes: int, first_stage: int) -> float:
        """The linear layers' multiply-adds, over those of a plain pass of the mean example."""
        reads = sum(len(example.targets) for example in batch.examples)
        whole = self._work(batch, batch.distinct_tokens, reads)
        each_probe = self._work(batch, batch.distinct_tokens, reads, first_stage)
        return (whole + (probes - 1) * each_probe) / self._unit(batch)

    def factored_passes(self, batch: Batch, probes: LayerProbes, reads: int) -> float:
        """The same for factored probes. Each runs the products after its own layer."""
        # Transformers defines a block's products in the order in which they run, near enough.
        names, sizes = [p.weight for p, _ in self._products], [size for _, size in self._products]
        work = batch.distinct_tokens * sum(sizes) + 2 * reads * self._head(batch)
        for layer in probes.layers:
            work += batch.distinct_tokens * layer.inputs.numel()
            if len(layer.outputs):
                number = names.index(layer.name)
                after, stage = sum(sizes[number + 1 :]), self._products[number][0].stage
                again = sum(size for p, size in self._products if p.stage >= stage) - after
                work += reads * ((len(layer.outputs) + 1) * after + again)
        return float(work / self._unit(batch))

    def _work(self, batch: Batch, tokens: float, reads: float, first_stage: int = 0) -> float:
        return reads * self._head(batch) + sum(
            size * (min(reads, tokens) if product.reads_only else tokens)
            for product, size in self._products
            if product.stage >= first_stage
        )

    def _unit(self, batch: Batch) -> float:
        tokens = fmean(len(example.tokens) for example in batch.examples)
        return self._work(batch, tokens, fmean(len(example.targets) for example in batch.examples))

    def _head(self, batch: Batch) -> int:
        return int(self._logits(batch) * self._config.hidden_size)

    def _logits(self, batch: Batch) -> int:
        return int(self._config.vocab_size if batch.answers is None else len(batch.answers))
