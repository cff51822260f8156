"""The keys and values that incremental decoding keeps of earlier tokens."""

import torch
from torch import Tensor

from xlm.nn.ops import to_device
from xlm.nn.shapes import padded_time, pads_shapes, power_of_two


class KVCache:
    """Preallocated slots for keys and values: the right-padded prompts, then `width` per step.

    A row holds all `width` hypotheses of one prompt, and an attention mask gives each its
    slots. So they share the prompt's slots, and beams are reordered without copying any.
    With a sliding `window`, a token attends to only that many tokens, as it did in training.

    On a device that needs few shapes, a step also reads some unfilled slots, which its mask hides.
    """

    def __init__(
        self,
        lengths: Tensor,
        new_tokens: int,
        width: int = 1,
        window: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        """The cache is on `device`, or else where the prompts' `lengths` are."""
        device = device or lengths.device
        self.width = width
        self.filled = 0  # slots in use
        self.layers: list[Tensor] = []  # each [2, batch, heads, slots, head_dim]
        # Where each row is in `layers`, once some have been dropped; see `select`.
        self.stored_rows: Tensor | None = None
        self._window = window
        self._is_padded = pads_shapes(device)
        self.prompt_slots = int(lengths.max())
        self.slots = self.prompt_slots + width * new_tokens
        if self._is_padded:
            self.prompt_slots = padded_time(self.prompt_slots)
            self.slots = power_of_two(self.prompt_slots + width * new_tokens)

        lengths = to_device(lengths, device)
        slots = torch.arange(self.slots, device=device)
        after_prompts = slots - self.prompt_slots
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

    @property
    def _read_slots(self) -> int:
        if self._is_padded and self.filled > self.prompt_slots:
            return power_of_two(self.filled)
        return self.filled

    def _is_filled(self) -> Tensor:
        return torch.arange(self.slots, device=self._mask.device) < self.filled

    def _for_attention(self, mask: Tensor) -> Tensor:
        """Return the part of `mask` for the slots that are read: [batch, 1, width, slots]."""
        if self._is_padded:
            mask = mask.where(self._is_filled(), -torch.inf)
        return mask[:, None, :, : self._read_slots]

    def _new_layer(self, like: Tensor, rows: int) -> Tensor:
        _, _, heads, _, head_dim = like.shape
        layer = like.new_empty(2, rows, heads, self.slots, head_dim)
        return layer.zero_() if self._is_padded else layer  # No mask could hide a NaN.

    def advance(self, slots: int) -> Tensor | None:
        """Claim the next slots. Return the new tokens' attention mask, or None for the prompts."""
        start = self.filled
        self.filled += slots
        if start == 0:
            return None
        step = (start - self.prompt_slots) // self.width
        if self._window and self.prompt_slots + step >= self._window:
            self._mask.masked_fill_(self._steps[:, None] <= step - self._window, -torch.inf)
        return self._for_attention(self._mask)

    def mask_within(self, reach: int) -> Tensor:
        """Return the last step's mask for a local layer, which sees `reach` earlier tokens."""
        step = (self.filled - self.prompt_slots) // self.width - 1
        mask = self._mask.masked_fill(self._steps[:, None] < step - reach, -torch.inf)
        return self._for_attention(mask)

    def store(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        """Add a layer's keys and values [batch, heads, time, head_dim], and return all so far."""
        return self.store_stacked(layer, torch.stack([keys, values]))

    def store_stacked(self, layer: int, stacked: Tensor) -> tuple[Tensor, ...]:
        """`store`, for keys and values that are one tensor [2, batch, heads, time, head_dim]."""
        _, batch, _, time, _ = stacked.shape
        self.compact()
        if layer == len(self.layers):
            self.layers.append(self._new_layer(stacked, batch))
        stored = self.layers[layer]
        stored.narrow(3, self.filled - time, time).copy_(stacked)
        return stored.narrow(3, 0, self._read_slots).unbind()

    def follow(self, parents: Tensor) -> None:
        """Reorder the beams: each continues the hypothesis given by `parents` [batch, width]."""
        if self._is_padded:
            inherited = self._mask.gather(1, parents[:, :, None].expand_as(self._mask))
            self._mask = inherited.where(self._is_filled(), self._mask)
            return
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
            new = self._new_layer(old, self.rows)
            new[:, :, :, : self._read_slots] = old[:, self.stored_rows, :, : self._read_slots]
            self.layers[layer] = new
        self.stored_rows = None
