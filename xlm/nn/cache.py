"""The keys and values that decoding keeps from step to step."""

import torch
from torch import Tensor


class KVCache:
    """Preallocated slots: first the right-padded prompts, then one for each decoding step.

    A slot remembers its token's index in its own row, so padding changes no result. With a
    `window`, a token sees only that many tokens, as it did in training.
    """

    def __init__(self, lengths: Tensor, new_tokens: int, window: int | None = None) -> None:
        self.window = window
        self.filled = 0
        self.lengths = lengths  # [batch] tokens so far
        slots = torch.arange(int(lengths.max()) + new_tokens, device=lengths.device)
        self._indices = torch.where(slots < lengths[:, None], slots, -1)  # [batch, slots]
        self._layers: list[Tensor] = []  # each [2, batch, heads, slots, head_dim]

    def advance(self, steps: int) -> Tensor | None:
        """Claim the next slots. After the prompts, return what the new token sees."""
        start, self.filled = self.filled, self.filled + steps
        if start == 0:
            return None
        self._indices[:, start] = self.lengths
        self.lengths = self.lengths + 1
        indices = self._indices[:, : self.filled]
        oldest = (self.lengths[:, None] - self.window).clamp(min=0) if self.window else 0
        return (indices >= oldest)[:, None, None, :]

    def store(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Put a layer's new [batch, heads, steps, head_dim] entries in; return all so far."""
        batch, heads, steps, head_dim = keys.shape
        if layer == len(self._layers):
            self._layers.append(keys.new_empty(2, batch, heads, self._indices.size(1), head_dim))
        stored = self._layers[layer][:, :, :, : self.filled]
        stored[0, :, :, -steps:] = keys
        stored[1, :, :, -steps:] = values
        return stored[0], stored[1]

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder rows: finished ones leave, and beams change places."""
        self.lengths = self.lengths[rows]
        self._indices = self._indices[rows]
        for layer, old in enumerate(self._layers):
            new = old if len(rows) == old.size(1) else old.new_empty(2, len(rows), *old.shape[2:])
            new[:, :, :, : self.filled] = old[:, rows, :, : self.filled]
            self._layers[layer] = new
