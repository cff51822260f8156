"""What decoding keeps from step to step."""

import torch
from torch import Tensor


class KVCache:
    """Preallocated slots for keys and values: the right-padded prompts, then `width` a step.

    A row holds all `width` hypotheses of one prompt, and a mask says which slots each of them
    sees. So they share the prompt's slots, and a beam changes places without copying any.
    With a `window`, a token sees only that many tokens, as it did in training.
    """

    def __init__(
        self, lengths: Tensor, new_tokens: int, width: int = 1, window: int | None = None
    ) -> None:
        self.filled = 0
        self._width, self._window, self._longest = width, window, int(lengths.max())
        slots = torch.arange(self._longest + width * new_tokens, device=lengths.device)
        is_new = slots >= self._longest
        # [batch, slots] the step that writes each slot; the prompts' count back from -1.
        self._steps = torch.where(
            is_new, (slots - self._longest) // width, slots - lengths[:, None]
        )
        is_own = (slots - self._longest) % width == torch.arange(width, device=slots.device)[
            :, None
        ]
        seen = torch.where(is_new, is_own, self._steps[:, None] < 0)
        self._mask = torch.where(seen, 0.0, -torch.inf)  # [batch, width, slots]
        self._layers: list[Tensor] = []  # each [2, batch, heads, slots, head_dim]

    def advance(self, steps: int) -> Tensor | None:
        """Claim the next slots. After the prompts, return what the new tokens see."""
        start, self.filled = self.filled, self.filled + steps
        if start == 0:
            return None
        step = (start - self._longest) // self._width
        if self._window and self._longest + step >= self._window:
            self._mask.masked_fill_(self._steps[:, None] <= step - self._window, -torch.inf)
        return self._mask[:, None, :, : self.filled]

    def store(self, layer: int, new: Tensor) -> tuple[Tensor, ...]:
        """Add a layer's keys and values [2, batch, heads, steps, head_dim]; return all so far."""
        if layer == len(self._layers):
            self._layers.append(new.new_empty(*new.shape[:3], self._mask.size(2), new.size(4)))
        stored, steps = self._layers[layer], new.size(3)
        stored.narrow(3, self.filled - steps, steps).copy_(new)
        return stored.narrow(3, 0, self.filled).unbind()

    def follow(self, parents: Tensor) -> None:
        """Let each hypothesis go on from the one of its row that `parents` [batch, width] names."""
        past = self._mask[:, :, : self.filled]
        past.copy_(past.gather(1, parents[:, :, None].expand_as(past)))

    def select(self, rows: Tensor) -> None:
        """Keep only these rows."""
        self._steps, self._mask = self._steps[rows], self._mask[rows]
        for layer, old in enumerate(self._layers):
            new = old.new_empty(2, len(rows), *old.shape[2:])
            new[:, :, :, : self.filled] = old[:, rows, :, : self.filled]
            self._layers[layer] = new
