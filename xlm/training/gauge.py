"""How much work a run does: its tokens and, on a GPU, its memory and share of the peak rate."""

import re
from collections.abc import Sequence

import torch

from xlm.nn.config import TransformerConfig
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.network import Network

# TFLOP/s of dense 16-bit products that add up in float32, by the words of a card's name.
# The first that fits counts.
_PEAKS = {
    "B200": 2250, "H200 NVL": 835, "H200": 989, "GH200": 989, "H100 PCIe": 756, "H100 NVL": 835,
    "H100": 989, "A100": 312, "L40S": 362, "A40": 150, "A10": 125, "L4": 121, "V100 PCIe": 112,
    "V100": 125, "T4": 65,
}  # fmt: skip


def peak_rate(card: str) -> float | None:
    words = set(re.findall(r"\w+", card.upper()))
    fitting = (rate for name, rate in _PEAKS.items() if {*name.upper().split()} <= words)
    return None if "MIG" in words else next((1e12 * rate for rate in fitting), None)


def operations(config: TransformerConfig, batch: Batch, pad_id: int) -> float:
    """In a batch's products, forward and backward. Padding and what is skipped do not count."""
    tokens, time = int((batch.tokens != pad_id).sum()), batch.tokens.size(-1)
    targets = int((batch.targets != NO_TARGET).sum())
    width, shared = config.embed_dim, config.head_dim * (config.shared_heads or config.heads)
    seen = time / 2 if batch.prefix is None else time
    attending = width * (width + 2 * shared + 2 * seen)
    rest = width * (width + (3 if config.switches.activation == "swiglu" else 2) * config.gated_dim)
    head = width * config.vocab_size if batch.targets.shape == batch.tokens.shape else 0
    return 6 * (tokens * (config.layers * (attending + rest) - rest) + targets * (rest + head))


class Gauge:
    def __init__(self, network: Network, precision: torch.dtype, processes: int) -> None:
        self._config, self._pad_id = network.transformer.config, network.tokenizer.pad_id
        self._device, self._rate = network.transformer.device, 0.0
        all_learn = all(parameter.requires_grad for parameter in network.parameters())
        if self._device.type == "cuda" and precision != torch.float32 and all_learn:
            self._rate = processes * (peak_rate(torch.cuda.get_device_name(self._device)) or 0)

    def tokens(self, batches: Sequence[Batch]) -> int:
        return sum(int((batch.tokens != self._pad_id).sum()) for batch in batches)

    def least_seconds(self, batches: Sequence[Batch]) -> float:
        """What an update would take at the peak rate; 0 where that is not known."""
        if not self._rate:
            return 0.0
        return sum(operations(self._config, batch, self._pad_id) for batch in batches) / self._rate

    def peak_gigabytes(self) -> float:
        """Of tensors on this process's GPU; 0 on other devices."""
        is_gpu = self._device.type == "cuda"
        return torch.cuda.max_memory_allocated(self._device) / 1e9 if is_gpu else 0.0
