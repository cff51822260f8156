"""The keys and values that incremental decoding keeps of earlier tokens."""

import torch
from torch import Tensor


class KVCache:
    """Preallocated slots for keys and values: the right-padded prompts, then `width` per step.

    A row holds all `width` hypotheses of one prompt, and an attention mask gives each its
    slots. So they share the prompt's slots, and beams are reordered without copying any.
    With a sliding `window`, a token attends to only that many tokens, as it did in training.
    """

    def __init__(
        self, lengths: Tensor, new_tokens: int, width: int = 1, window: int | None = None
    ) -> None:
        self.width = width
        self.filled = 0  # slots in use
        self.layers: list[Tensor] = []  # each [2, batch, heads, slots, head_dim]
        # Where each row is in `layers`, once some have been dropped; see `select`.
        self.stored_rows: Tensor | None = None
        self._window = window
        self._prompt_slots = int(lengths.max())
        self.slots = self._prompt_slots + width * new_tokens

        slots = torch.arange(self.slots, device=lengths.device)
        after_prompts = slots - self._prompt_slots
        is_new = after_prompts >= 0
        # The step that writes each slot, [batch, slots]. A prompt's tokens count back from -1.
        self._steps = torch.where(is_new, after_prompts // width, slots - lengths[:, None])

        # At first a hypothesis attends to its prompt, and to its own slot of each step.
        hypotheses = torch.arange(width, device=slots.device)[:, None]
        is_own_slot = after_prompts % width == hypotheses
        is_prompt = self._steps[:, None] < 0
        allowed = torch.where(is_new, is_own_slot, is_prompt)
        self._mask = torch.where(allowed, 0.0, -torch.inf)  # [batch, width, slots]

    @property
    def rows(self) -> int:
        return len(self._mask)

    def advance(self, slots: int) -> Tensor | None:
        """Claim the next slots. Return the new tokens' attention mask, or None for the prompts."""
        start = self.filled
        self.filled += slots
        if start == 0:
            return None
        step = (start - self._prompt_slots) // self.width
        if self._window and self._prompt_slots + step >= self._window:
            self._mask.masked_fill_(self._steps[:, None] <= step - self._window, -torch.inf)
        return self._mask[:, None, :, : self.filled]

    def mask_within(self, reach: int) -> Tensor:
        """Return the last step's mask for a local layer, which sees `reach` earlier tokens."""
        step = (self.filled - self._prompt_slots) // self.width - 1
        mask = self._mask.masked_fill(self._steps[:, None] < step - reach, -torch.inf)
        return mask[:, None, :, : self.filled]

    def store(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        """Add a layer's keys and values [batch, heads, time, head_dim], and return all so far."""
        return self.store_stacked(layer, torch.stack([keys, values]))

    def store_stacked(self, layer: int, stacked: Tensor) -> tuple[Tensor, ...]:
        """`store`, for keys and values that are one tensor [2, batch, heads, time, head_dim]."""
        _, batch, heads, time, head_dim = stacked.shape
        self.compact()
        if layer == len(self.layers):
            self.layers.append(stacked.new_empty(2, batch, heads, self.slots, head_dim))
        stored = self.layers[layer]
        stored.narrow(3, self.filled - time, time).copy_(stacked)
        return stored.narrow(3, 0, self.filled).unbind()

    def follow(self, parents: Tensor) -> None:
        """Reorder the beams: each continues the hypothesis given by `parents` [batch, width]."""
        past = self._mask[:, :, : self.filled]
        past.copy_(past.gather(1, parents[:, :, None].expand_as(past)))

    def select(self, rows: Tensor) -> None:
        """Keep only these rows. Their keys and values stay where they are until `compact`."""
        self._steps = self._steps[rows]
        self._mask = self._mask[rows]
        self.stored_rows = rows if self.stored_rows is None else self.stored_rows[rows]

    def compact(self) -> None:
        """Give each row its own keys and values, at its own index."""
        if self.stored_rows is None:
            return
        for layer, old in enumerate(self.layers):
            new = old.new_empty(2, self.rows, *old.shape[2:])
            new[:, :, :, : self.filled] = old[:, self.stored_rows, :, : self.filled]
            self.layers[layer] = new
        self.stored_rows = None
