"""How much work an update is: its tokens and, on a GPU, its FLOPs and memory."""

from collections.abc import Sequence

import torch

from xlm.nn.device import peak_rate
from xlm.nn.transformer import TransformerConfig
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.multitask import MultiTaskModel

# A multiply-add is two FLOPs, and the backward pass does twice the forward's work.
_FLOPS_PER_PRODUCT = 6


def operations(config: TransformerConfig, batch: Batch, pad_id: int) -> float:
    """Return a batch's matmul FLOPs, forward and backward, without padding and skipped work."""
    tokens = int((batch.tokens != pad_id).sum())
    targets = int((batch.targets != NO_TARGET).sum())
    time = batch.tokens.size(-1)
    keys_seen = time / 2 if batch.prefix is None else time  # by an average query

    # Multiply-adds for one token in one block, up to the attention's result and from there on.
    width = config.embed_dim
    query_width = config.heads * config.head_dim
    key_width = (config.kv_heads or config.heads) * config.head_dim
    attention = width * (query_width + 2 * key_width) + 2 * keys_seen * query_width
    feed_forward_matrices = 3 if config.switches.is_gated else 2
    after_attention = width * (query_width + feed_forward_matrices * config.intermediate_size)

    has_token_targets = batch.targets.shape == batch.tokens.shape
    head = width * config.vocab_size if has_token_targets else 0
    # In the last block, only the positions with a target go on after the attention.
    per_token = config.layers * (attention + after_attention) - after_attention
    return _FLOPS_PER_PRODUCT * (tokens * per_token + targets * (after_attention + head))


class Throughput:
    """Counts an update's tokens and, on a GPU, its memory and its FLOP utilization (MFU)."""

    def __init__(self, network: MultiTaskModel, precision: torch.dtype, processes: int) -> None:
        self._config = network.transformer.config
        self._pad_id = network.tokenizer.pad_id
        self._device = network.transformer.device
        self._peak_flops = 0.0
        # The peak is known for 16 bits, and `operations` counts a whole backward pass.
        all_trainable = all(parameter.requires_grad for parameter in network.parameters())
        if self._device.type == "cuda" and precision != torch.float32 and all_trainable:
            card_flops = peak_rate(torch.cuda.get_device_name(self._device)) or 0
            self._peak_flops = processes * card_flops

    def tokens(self, batches: Sequence[Batch]) -> int:
        return sum(int((batch.tokens != self._pad_id).sum()) for batch in batches)

    def least_seconds(self, batches: Sequence[Batch]) -> float:
        """Return the time that an update would take at peak FLOP/s, or 0 if that is unknown."""
        if not self._peak_flops:
            return 0.0
        flops = sum(operations(self._config, batch, self._pad_id) for batch in batches)
        return flops / self._peak_flops

    def peak_gigabytes(self) -> float:
        """Return the peak memory allocated on this rank's GPU, or 0 on other devices."""
        if self._device.type != "cuda":
            return 0.0
        return torch.cuda.max_memory_allocated(self._device) / 1e9
