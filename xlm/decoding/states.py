"""What one model remembers of a batch while it decodes, and the quickest sound way to run it.

The stock model takes a fast step. A changed model runs its own `forward` with a KV cache if that
gives the same logits as reading the whole text, and otherwise reads the whole text at each step.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from xlm.decoding.prompts import Prompt, prompt_inputs
from xlm.nn.decode_kernel import KernelStep
from xlm.nn.decode_step import PlainStep, TorchStep, has_default_block
from xlm.nn.kv_cache import KVCache
from xlm.nn.ops import to_device
from xlm.nn.shapes import pads_shapes, power_of_two, with_rows
from xlm.nn.stock import find_change
from xlm.nn.transformer import Transformer

log = logging.getLogger(__name__)

# Hypotheses that share a row attend over each other's slots, at a cost of the beam's square.
WIDEST_SHARED_BEAM = 24
# How far cached logits may be from recomputed ones, as a share of their norm. In float32 the two
# differ by about 1e-6; 16 bits and a GPU's TF32 keep only two or three digits.
_FLOAT32_ROUNDING = 1e-4
_COARSE_ROUNDING = 0.03
_SHORTEST_TRIAL = 8  # tokens: a prefix, some causal ones, padding and two steps


class State(Protocol):
    """Each prompt is a row, with one hypothesis at first and the beam size of them after that."""

    def logits(self) -> Tensor:
        """Return the next tokens' logits [rows, hypotheses, vocab], which may be overwritten."""

    def keep(self, rows: Tensor) -> None:
        """Keep only these rows."""

    def advance(self, tokens: Tensor, parents: Tensor | None) -> None:
        """Append `tokens` [rows, hypotheses] to the hypotheses `parents`, or to the only ones."""


def read_prompts(
    transformer: Transformer, prompts: Sequence[Prompt], beam: int, window: int | None
) -> State:
    """Start decoding with `beam` hypotheses for each prompt, which see `window` tokens back."""
    change = find_change(transformer)
    if change is not None:
        if not _works_with_cache(transformer, prompts, window):
            log.debug("Decoding without a KV cache, which changes this model's logits.")
            return RecomputedState(transformer, prompts, window)
        log.debug("Decoding with the model's own forward, since %s.", change)
    kind = PaddedState if pads_shapes(transformer.device) else CachedState
    return kind(transformer, prompts, beam, window, is_stock=change is None)


class CachedState:
    """Decoding with a KV cache. In a wide beam, each hypothesis has a row of it to itself."""

    def __init__(
        self,
        transformer: Transformer,
        prompts: Sequence[Prompt],
        beam: int,
        window: int | None,
        *,
        is_stock: bool,
    ) -> None:
        device = transformer.device
        lengths = torch.tensor([len(prompt.ids) for prompt in prompts])
        most_new = max(prompt.max_new for prompt in prompts)
        self._is_wide = beam > WIDEST_SHARED_BEAM
        self.cache = KVCache(lengths, most_new, 1 if self._is_wide else beam, window, device)
        self._positions = transformer.config.positions
        # In a wide beam, each hypothesis's row of the cache: [prompts, hypotheses].
        self._cache_rows = torch.arange(len(prompts), device=device)[:, None]

        if not is_stock or not has_default_block(transformer):
            self.step = PlainStep(transformer, self.cache)
        elif KernelStep.suits(transformer, self.cache):
            self.step = KernelStep(transformer, self.cache)
        else:
            self.step = TorchStep(transformer, self.cache)

        inputs = prompt_inputs(prompts, device, self.cache.prompt_slots)
        prefix = torch.tensor([prompt.prefix for prompt in prompts])
        self._logits = self.step.prefill(inputs, prefix, lengths)
        self._last_inputs = inputs[self._cache_rows, to_device(lengths[:, None] - 1, device)]

    def logits(self) -> Tensor:
        return self._logits

    def keep(self, rows: Tensor) -> None:
        if self._is_wide:
            self._cache_rows = self._cache_rows[rows]  # The next step drops the other rows.
        else:
            self._select(rows)

    def advance(self, tokens: Tensor, parents: Tensor | None) -> None:
        if parents is not None and self._is_wide:
            self._select(self._cache_rows.gather(1, parents).flatten())
            self.cache.compact()  # Several hypotheses may have one parent.
            self._cache_rows = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
        elif parents is not None:
            self.cache.follow(parents)
        self._last_inputs = self._last_inputs.followed_by(tokens.reshape(-1, self.cache.width))
        if self._positions:
            # A finished row may stay in the batch, and run past the last learned position.
            self._last_inputs.positions.clamp_(max=self._positions - 1)
        self._logits = self.step(self._last_inputs).view(*tokens.shape, -1)

    def _select(self, rows: Tensor) -> None:
        self.cache.select(rows)
        self._last_inputs = self._last_inputs[rows]


class PaddedState:
    """A `CachedState` whose rows are a power of two, for a device that needs few shapes.

    It takes and returns tensors on the CPU, so that the search's own shapes do not matter.
    """

    def __init__(
        self,
        transformer: Transformer,
        prompts: Sequence[Prompt],
        beam: int,
        window: int | None,
        *,
        is_stock: bool,
    ) -> None:
        self._device = transformer.device
        self._size = power_of_two(len(prompts))
        self._rows = torch.arange(len(prompts))  # those of the padded state that are in use
        padding = [prompts[0]] * (self._size - len(prompts))
        self._state = CachedState(
            transformer, [*prompts, *padding], beam, window, is_stock=is_stock
        )

    def logits(self) -> Tensor:
        return self._state.logits().cpu()[self._rows]

    def keep(self, rows: Tensor) -> None:
        self._rows = self._rows[rows]
        if power_of_two(len(rows)) < self._size:
            self._size = power_of_two(len(rows))
            self._state.keep(with_rows(self._rows, self._size).to(self._device))
            self._rows = torch.arange(len(rows))

    def advance(self, tokens: Tensor, parents: Tensor | None) -> None:
        if parents is not None:
            parents = self._padded(parents)
        self._state.advance(self._padded(tokens), parents)

    def _padded(self, values: Tensor) -> Tensor:
        padded = values.new_zeros(self._size, values.size(1))
        padded[self._rows] = values
        return padded.to(self._device)


class RecomputedState:
    """Decoding that reads each hypothesis's whole text at every step: slow, but always right."""

    def __init__(
        self, transformer: Transformer, prompts: Sequence[Prompt], window: int | None
    ) -> None:
        self._transformer = transformer
        self._window = window
        self._rows = [[prompt] for prompt in prompts]  # the text of each row's hypotheses

    def logits(self) -> Tensor:
        texts: list[Prompt] = []
        for row in self._rows:
            texts += row
        if self._window:
            texts = [_last_tokens(text, self._window) for text in texts]
        prefix = torch.tensor([text.prefix for text in texts])
        inputs = prompt_inputs(texts, self._transformer.device)
        hidden = self._transformer(**vars(inputs), prefix=prefix if prefix.any() else None)
        last_states = hidden[range(len(texts)), [len(text.ids) - 1 for text in texts]]
        logits = self._transformer.logits(last_states)
        return logits.view(len(self._rows), -1, logits.size(-1))

    def keep(self, rows: Tensor) -> None:
        self._rows = [self._rows[row] for row in rows.tolist()]

    def advance(self, tokens: Tensor, parents: Tensor | None) -> None:
        if parents is None:
            parents = torch.zeros_like(tokens)
        for row, texts in enumerate(self._rows):
            choices = zip(parents[row].tolist(), tokens[row].tolist(), strict=True)
            self._rows[row] = [_appended(texts[parent], token) for parent, token in choices]


def _appended(text: Prompt, token: int) -> Prompt:
    return dataclasses.replace(
        text,
        ids=[*text.ids, token],
        positions=[*text.positions, text.positions[-1] + 1] if text.positions else None,
        segments=[*text.segments, text.segments[-1]] if text.segments else None,
        added=[*text.added, text.added[-1]] if text.added else None,
    )


def _last_tokens(text: Prompt, count: int) -> Prompt:
    start = max(0, len(text.ids) - count)
    return dataclasses.replace(
        text,
        ids=text.ids[start:],
        prefix=max(0, text.prefix - start),
        positions=text.positions[start:] if text.positions else None,
        segments=text.segments[start:] if text.segments else None,
        added=text.added[start:] if text.added else None,
    )


def _works_with_cache(
    transformer: Transformer, prompts: Sequence[Prompt], window: int | None
) -> bool:
    """Try two steps of a beam search, with a cache and without, on text as long as the batch's.

    The answer holds for the present weights alone, as a fault can hide behind a matrix of zeros.
    So it is never kept.
    """
    length = max(len(prompt.ids) + prompt.max_new - 1 for prompt in prompts)
    length = max(_SHORTEST_TRIAL, min(length, window or length))
    ids = [n % transformer.config.vocab_size for n in range(length - 2)]
    prefix = min(max(prompt.prefix for prompt in prompts), length - 5)
    # The second text is the one that is continued: it has padding, and changes its row.
    texts = [Prompt(ids, max_new=3, prefix=prefix), Prompt(ids[2:], max_new=3, prefix=prefix)]

    def after_two_steps(state: State) -> Tensor:
        tokens = torch.tensor([[1, 2]], device=transformer.device)
        state.keep(torch.tensor([1], device=transformer.device))
        state.advance(tokens, parents=torch.zeros_like(tokens))
        state.advance(tokens, parents=2 - tokens)  # The two hypotheses change places.
        logits = state.logits().float()
        return logits - logits.mean(-1, keepdim=True)

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        expected = after_two_steps(RecomputedState(transformer, texts, window=None))
        try:
            state = CachedState(transformer, texts, beam=2, window=None, is_stock=False)
            cached = after_two_steps(state)
        except Exception:
            return False  # Code that was not written for a cache may reject it in any way.
    if len(state.cache.layers) < len(transformer.blocks):
        return False
    return bool((cached - expected).norm() <= _rounding(transformer) * expected.norm())


def _rounding(transformer: Transformer) -> float:
    has_16_bits = any(parameter.element_size() == 2 for parameter in transformer.parameters())
    if has_16_bits or transformer.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        return _COARSE_ROUNDING
    return _FLOAT32_ROUNDING
