"""Stepping a batch of prompts through the transformer, one token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.nn.cache import KVCache
from xlm.nn.stepper import stepper_for
from xlm.nn.transformer import Transformer

_BLOCK = 64


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    max_new: int = 0
    prefix: int = 0  # how many tokens at its start attend both ways
    positions: Sequence[int] | None = None  # new tokens count on from the last position,
    segments: Sequence[int] | None = None  # and stay in the last segment
    seed: int = 0
    added: Sequence[Sequence[int]] | None = None  # new tokens get the last token's
    may_copy: bool = False  # whether the repetition penalty spares its tokens


@dataclass(frozen=True)
class Search:
    eos_id: int
    banned: Sequence[int] = ()
    min_new: int = 0
    runs_on: bool = False  # before `min_new`, <eos> is a line break rather than forbidden
    window: int | None = None
    samples: int = 1
    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    beam: int = 0  # 0 samples, or is greedy at temperature 0
    length_penalty: float = 1.0


@dataclass(frozen=True)
class Hypothesis:
    ids: list[int]  # without the closing <eos>
    log_probability: float  # with it, if there is one


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Rows padded on the right with 0; which id pads is all one, as no real token sees it."""
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows], device=device)


def prompt_tensors(prompts: Sequence[Prompt], device: torch.device) -> tuple[Tensor, ...]:
    """Tokens, positions and segments [batch, time]."""
    return (
        padded([p.ids for p in prompts], device),
        padded([p.positions or range(len(p.ids)) for p in prompts], device),
        padded([p.segments or [0] * len(p.ids) for p in prompts], device),
    )


def best_tokens(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along the last axis, with at most `count` results.

    A CPU's `topk` and `argmax` take one number at a time, while `amax` takes many. So the best
    blocks of the vocabulary are found first: the best tokens all lie in them.
    """
    *leading, vocab = log_probs.shape
    if not log_probs.is_cpu or log_probs.numel() < 2**14 or 4 * count * _BLOCK > vocab:
        return log_probs.topk(min(count, vocab))
    whole = vocab - vocab % _BLOCK
    blocks = log_probs[..., :whole].unflatten(-1, (-1, _BLOCK)).amax(-1).topk(count).indices
    in_blocks = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(-2)
    ids = torch.cat([in_blocks, torch.arange(whole, vocab).expand(*leading, -1)], -1)
    values, places = log_probs.gather(-1, ids).topk(count)
    return values, ids.gather(-1, places)


class Decoder:
    """Holds the scores of each hypothesis's next token, and takes the tokens that a search chooses.

    Each prompt is a row with one hypothesis at first, and with a beam's width of them after that.
    """

    def __init__(self, transformer: Transformer, prompts: Sequence[Prompt], search: Search) -> None:
        self._search = search
        self.steps = 0
        device = transformer.device
        tokens, positions, segments = prompt_tensors(prompts, device)
        lengths = torch.tensor([len(prompt.ids) for prompt in prompts], device=device)
        last = torch.arange(tokens.size(1), device=device) == lengths[:, None] - 1
        prefix = torch.tensor([prompt.prefix for prompt in prompts])
        longest = max(prompt.max_new for prompt in prompts)
        self._cache = KVCache(lengths, longest, search.beam or 1, search.window)
        self._positions, self._segments = positions[last][:, None], segments[last][:, None]
        added = None
        if prompts[0].added is not None:
            added = pad_sequence([torch.tensor(p.added) for p in prompts], True).to(device)
        self._added = None if added is None else added[last][:, None]
        hidden = transformer(
            tokens,
            prefix=prefix if prefix.any() else None,
            positions=positions,
            segments=segments,
            added=added,
            select=last,
            cache=self._cache,
        )
        self._logits = transformer.logits(hidden)[:, None]
        self._step = stepper_for(transformer, self._cache)
        size = self._logits.size(-1)  # an adapter's own tokens may have no logits
        banned = [i for i in search.banned if i < size]
        self._banned = torch.tensor(banned, dtype=torch.long, device=device)
        self._written: Tensor | None = None  # [rows, hypotheses, vocabulary]
        if search.repetition_penalty != 1:
            self._written = torch.zeros_like(self._logits, dtype=torch.bool)
            for row, prompt in enumerate(prompts):
                own = () if prompt.may_copy else prompt.ids[prompt.prefix :]
                self._written[row, 0, [i for i in own if i < size]] = True

    @property
    def may_end(self) -> bool:
        return self.steps >= self._search.min_new

    def log_probs(self) -> Tensor:
        """[rows, hypotheses, vocabulary], after the penalty and without what may not be written.

        They take the place of the logits, so ask once a step.
        """
        search, logits = self._search, self._logits
        if self._written is not None:
            self._written[..., search.eos_id] = False
            penalty = torch.where(
                logits > 0, 1 / search.repetition_penalty, search.repetition_penalty
            )
            logits = torch.where(self._written, logits * penalty, logits)
        log_probs = torch.log_softmax(logits, -1, out=logits)
        log_probs.index_fill_(-1, self._banned, -torch.inf)
        if not self.may_end and not search.runs_on:
            log_probs[..., search.eos_id] = -torch.inf
        return log_probs

    def keep(self, rows: Sequence[int]) -> None:
        """Let the other rows leave the batch."""
        if len(rows) < len(self._positions):
            kept = torch.tensor(rows, device=self._positions.device)
            self._cache.select(kept)
            self._positions, self._segments = self._positions[kept], self._segments[kept]
            self._written = None if self._written is None else self._written[kept]
            self._added = None if self._added is None else self._added[kept]

    def advance(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Add `tokens` [rows, hypotheses], each to the hypothesis that `parents` names."""
        if parents is not None:
            self._cache.follow(parents)
        if self._written is not None:
            if parents is not None:
                self._written = self._written.take_along_dim(parents[:, :, None], 1)
            self._written.scatter_(2, tokens[:, :, None], True)
        self.steps += 1
        self._positions = self._positions + 1
        self._logits = self._step(tokens, self._positions, self._segments, self._added)
