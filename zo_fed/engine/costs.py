"""What passes cost, in memory and in multiply-adds."""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from zo_fed.engine.micro_batches import Sizes
from zo_fed.engine.products import Product
from zo_fed.engine.weights import Weights
from zo_fed.tasks.batches import Batch


class Costs:
    def __init__(
        self, config: PreTrainedConfig, products: Sequence[Product], weights: Weights
    ) -> None:
        self._config = config
        shapes = [weights.exact[product.weight].shape for product in products]
        self._products = [(p, shape.numel()) for p, shape in zip(products, shapes, strict=True)]
        self._widest = max(max(shape) for shape in shapes)
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        # Bytes of one token's keys and values.
        self.remembered: int = (
            8 * config.num_hidden_layers * width * getattr(config, "num_key_value_heads", heads)
        )
        self._largest = max(shape.numel() for shape in shapes)

    def sizes(self, batch: Batch, reads_only: bool, copies_weights: bool) -> Sizes:
        """Bytes at the peak of a pass."""
        # Two of the widest activations and several narrow ones, in float32.
        per_token = 4 * (2 * self._widest + 6 * self._config.hidden_size)
        whole, probed = [], []
        for example in batch.examples:
            length, reads = len(example.tokens), len(example.targets)
            logits, scores = 8 * self._logits(batch) * reads, 12 * self._config.num_attention_heads
            whole.append(length * (per_token + 4 * length) + logits)
            probed.append(
                reads * (per_token + scores * length) + logits if reads_only else whole[-1]
            )
        tokens = sum(len(example.tokens) for example in batch.examples)
        # A probe's own copy of a weight is made in float32, then rounded.
        return Sizes(whole, probed, 6 * self._largest * copies_weights, tokens)

    def passes(self, batch: Batch, probes: int, first_stage: int, reads_only: bool) -> float:
        """The linear layers' multiply-adds, over those of a plain pass of the mean example."""
        tokens = sum(len(example.tokens) for example in batch.examples)
        reads = sum(len(example.targets) for example in batch.examples)
        plain = each_probe = reads * self._logits(batch) * self._config.hidden_size
        below = 0
        for product, size in self._products:
            work = size * (reads if product.reads_only else tokens)
            plain += work
            if product.stage < first_stage:
                below += work
            else:
                each_probe += size * reads if reads_only else work
        trunk = plain if reads_only else below
        return float((len(batch) or len(batch.examples)) * (trunk + probes * each_probe) / plain)

    def _logits(self, batch: Batch) -> int:
        return int(self._config.vocab_size if batch.answers is None else len(batch.answers))
