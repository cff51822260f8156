"""Autoregressive decoding: greedy, sampling and beam search, with a KV cache.

Each prompt has its own random seed and stops on its own, so batching changes no output.
"""

import bisect
import dataclasses
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.config import GenerateOptions
from xlm.config.inference import DEFAULT_TEMPERATURE, MOST_BEAM
from xlm.decoding.prompts import Prompt, in_batches, prompt_tensors
from xlm.errors import OptionError
from xlm.nn.decode_kernel import MOST_PREFILL, CompiledDecodeStep
from xlm.nn.decode_step import KVCache, decode_step
from xlm.nn.transformer import Transformer

if TYPE_CHECKING:
    from xlm.tasks.base import Task

_BLOCK = 64
# Hypotheses that share a row attend over each other's slots, at a cost of the beam's square.
_WIDEST_SHARED_BEAM = 24
_WIDE_BEAM_ROWS = 512  # hypotheses decoded together above that
_BLOCKED = -1e4  # added to a repeat's log-probability; finite, as nothing else may be left


@dataclass(frozen=True)
class Search:
    """Decoding settings, for greedy decoding, sampling or beam search."""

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
    beam: int = 0  # beam size; 0 is sampling, or greedy decoding at temperature 0
    length_penalty: float = 1.0
    no_repeat_ngram: int = 0
    ensemble: Sequence[Transformer] = ()  # further models, whose probabilities are averaged in
    bias: Tensor | None = None  # [vocabulary], added to the logits


@dataclass(frozen=True)
class Hypothesis:
    ids: list[int]  # without the closing <eos>
    log_probability: float  # includes that of <eos>, if it was generated


def best_tokens(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `topk` along the last axis, with at most `count` results.

    On a CPU, `amax` is vectorised while `topk` and `argmax` are not. So this first finds the best
    blocks of the vocabulary, which must contain the best tokens.
    """
    *leading, vocab = log_probs.shape
    if not log_probs.is_cpu or log_probs.numel() < 2**14 or 4 * count * _BLOCK > vocab:
        return log_probs.max(-1, keepdim=True) if count == 1 else log_probs.topk(min(count, vocab))
    whole = vocab - vocab % _BLOCK
    blocks = log_probs[..., :whole].unflatten(-1, (-1, _BLOCK)).amax(-1).topk(count).indices
    in_blocks = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(-2)
    ids = torch.cat([in_blocks, torch.arange(whole, vocab).expand(*leading, -1)], -1)
    values, indices = log_probs.gather(-1, ids).topk(count)
    return values, ids.gather(-1, indices)


class _ModelState:
    """One model's KV cache, and each hypothesis's next-token `logits`.

    Each prompt is a row, with one hypothesis at first and the beam size of them after that.
    In a wide beam, each hypothesis has a row of the cache to itself.
    """

    def __init__(self, transformer: Transformer, prompts: Sequence[Prompt], search: Search) -> None:
        device = transformer.device
        tokens, positions, segments = prompt_tensors(prompts, device)
        lengths = torch.tensor([len(prompt.ids) for prompt in prompts], device=device)
        last = torch.arange(tokens.size(1), device=device) == lengths[:, None] - 1
        prefix = torch.tensor([prompt.prefix for prompt in prompts])
        longest = max(prompt.max_new for prompt in prompts)
        self._is_wide = search.beam > _WIDEST_SHARED_BEAM
        width = 1 if self._is_wide else search.beam or 1
        self._cache = KVCache(lengths, longest, width, search.window)
        self._positions, self._segments = positions[last][:, None], segments[last][:, None]
        self._rows = torch.arange(len(prompts), device=device)[:, None]  # of a wide beam's cache
        added = None
        if prompts[0].added is not None:
            added = pad_sequence([torch.tensor(p.added) for p in prompts], True).to(device)
        self._added = None if added is None else added[last][:, None]
        self._step = decode_step(transformer, self._cache)
        if isinstance(self._step, CompiledDecodeStep) and tokens.numel() <= MOST_PREFILL:
            embedded = transformer.embed(tokens, positions, segments, added)
            self.logits = self._step.prefill(embedded, positions, prefix, lengths)
        else:
            hidden = transformer(
                tokens, prefix=prefix if prefix.any() else None, positions=positions,
                segments=segments, added=added, select=last, cache=self._cache,
            )  # fmt: skip
            self.logits = transformer.logits(hidden)[:, None]

    def keep(self, rows: Tensor) -> None:
        if self._is_wide:
            self._rows = self._rows[rows]
        else:
            self._select(rows)

    def _select(self, rows: Tensor) -> None:
        self._cache.select(rows)
        self._positions, self._segments = self._positions[rows], self._segments[rows]
        self._added = None if self._added is None else self._added[rows]

    def advance(self, tokens: Tensor, parents: Tensor | None) -> None:
        if parents is not None and self._is_wide:
            self._select(self._rows.gather(1, parents).flatten())
            self._rows = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
        elif parents is not None:
            self._cache.follow(parents)
        self._positions = self._positions + 1
        inputs = tokens.reshape(len(self._positions), -1), self._positions, self._segments
        self.logits = self._step(*inputs, self._added).view(*tokens.shape, -1)


class Decoder:
    """Incremental decoding: the next token's log-probabilities, under the search's constraints."""

    def __init__(self, transformer: Transformer, prompts: Sequence[Prompt], search: Search) -> None:
        self._search, self.steps = search, 0
        self._models = [_ModelState(m, prompts, search) for m in (transformer, *search.ensemble)]
        logits, device = self._models[0].logits, transformer.device
        size = logits.size(-1)  # an adapter's own tokens may have no logits
        banned = [i for i in search.banned if i < size]
        self._banned = torch.tensor(banned, dtype=torch.long, device=device)
        self._bias = None if search.bias is None else search.bias[:size].to(device)
        self._min_new = [prompt.min_new for prompt in prompts]
        self._written: Tensor | None = None  # [rows, hypotheses, steps]
        if search.no_repeat_ngram:
            self._written = self._banned.new_empty(len(prompts), 1, 0)
        self._seen: Tensor | None = None  # [rows, hypotheses, vocabulary]
        if search.repetition_penalty != 1:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
            for row, prompt in enumerate(prompts):
                own = () if prompt.may_copy else prompt.ids[prompt.prefix :]
                self._seen[row, 0, [i for i in own if i < size]] = True

    @property
    def may_end(self) -> bool:
        return self.steps >= self._search.min_new

    def log_probs(self) -> Tensor:
        """Return [rows, hypotheses, vocabulary]. It overwrites the logits: call it once a step."""
        search, (log_probs, *others) = self._search, map(self._penalized, self._models)
        if others:
            log_probs = torch.stack([log_probs, *others]).logsumexp(0) - math.log(len(self._models))
        log_probs.index_fill_(-1, self._banned, -torch.inf)
        if not self.may_end and not search.runs_on:
            log_probs[..., search.eos_id] = -torch.inf
        elif short := [row for row, least in enumerate(self._min_new) if self.steps < least]:
            log_probs[short, :, search.eos_id] = -torch.inf
        if self._written is not None and self.steps >= (size := search.no_repeat_ngram):
            grams = self._written.unfold(2, size, 1)  # [rows, hypotheses, n-grams, size]
            repeats = (grams[..., :-1] == grams[:, :, -1:, 1:]).all(-1)
            log_probs.scatter_add_(2, grams[..., -1], repeats.to(log_probs.dtype) * _BLOCKED)
        return log_probs

    def _penalized(self, model: _ModelState) -> Tensor:
        logits, penalty = model.logits, self._search.repetition_penalty
        if self._seen is not None:
            self._seen[..., self._search.eos_id] = False
            factors = torch.where(logits > 0, 1 / penalty, penalty)
            logits = torch.where(self._seen, logits * factors, logits)
        if self._bias is not None:
            logits += self._bias
        return torch.log_softmax(logits, -1, out=logits)

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these rows in the batch and the KV cache."""
        if len(rows) < len(self._min_new):
            kept = torch.tensor(rows, device=self._banned.device)
            self._min_new = [self._min_new[row] for row in rows]
            self._seen = None if self._seen is None else self._seen[kept]
            self._written = None if self._written is None else self._written[kept]
            for model in self._models:
                model.keep(kept)

    def advance(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Append `tokens` [rows, hypotheses] to the hypotheses `parents`, and run one step."""

        def inherited(state: Tensor) -> Tensor:
            return state if parents is None else state.take_along_dim(parents[:, :, None], 1)

        if self._seen is not None:
            self._seen = inherited(self._seen).scatter_(2, tokens[:, :, None], True)
        if self._written is not None:
            before = [inherited(self._written)] if self.steps else []
            self._written = torch.cat([*before, tokens[:, :, None]], 2)
        self.steps += 1
        for model in self._models:
            model.advance(tokens, parents)


def choose(log_probs: Tensor, uniform: Tensor, search: Search) -> Tensor:
    """Sample a token per row by inverting its CDF at `uniform` [rows], after top-k and top-p."""
    ids = None
    if search.top_k or search.top_p < 1:
        log_probs, ids = best_tokens(log_probs, search.top_k or log_probs.size(-1))
    probs = (log_probs.double() / max(search.temperature, 1e-200)).softmax(-1)
    if search.top_p < 1:
        probs = probs * (probs.cumsum(-1) - probs < search.top_p)
    cumulative = probs.cumsum(-1)
    picks = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return (picks if ids is None else ids.gather(1, picks))[:, 0]


def sample(transformer: Transformer, prompts: Sequence[Prompt], search: Search) -> list[Hypothesis]:
    decoder = Decoder(transformer, prompts, search)
    device = transformer.device
    f64_device = torch.device("cpu") if device.type == "mps" else device  # MPS has no float64
    rngs = [random.Random(prompt.seed) for prompt in prompts]
    generated: list[list[int]] = [[] for _ in prompts]
    totals = [0.0] * len(prompts)
    active = list(range(len(prompts)))
    while True:
        log_probs = decoder.log_probs()[:, 0]
        if search.temperature == 0:
            picked, tokens = best_tokens(log_probs, 1)  # each [rows, 1]
        else:
            draws = [rngs[index].random() for index in active]
            uniform = torch.tensor(draws, dtype=torch.float64, device=f64_device)
            tokens = choose(log_probs.to(f64_device), uniform, search).to(device)[:, None]
            picked = log_probs.gather(1, tokens)
        unfinished, scores = [], picked.tolist()
        for row, (index, (token,)) in enumerate(zip(active, tokens.tolist(), strict=True)):
            totals[index] += scores[row][0]
            if token != search.eos_id or not decoder.may_end:
                generated[index].append(token)
                if len(generated[index]) < prompts[index].max_new:
                    unfinished.append(row)
        if not unfinished:
            return [Hypothesis(ids, total) for ids, total in zip(generated, totals, strict=True)]
        if len(unfinished) < len(active):
            decoder.keep(unfinished)
            tokens, active = tokens[unfinished], [active[row] for row in unfinished]
        decoder.advance(tokens)


class _Beam:
    """The beam search state of one prompt: its open and finished hypotheses."""

    def __init__(self, prompt: Prompt, search: Search) -> None:
        self._max_new, self._search = prompt.max_new, search
        self.open = [Hypothesis([], 0.0)]
        self._finished: list[tuple[float, Hypothesis]] = []

    def extend(self, candidates: Iterable[tuple[float, int, int]], *, may_end: bool) -> list[int]:
        """Take the best (log-probability, parent, token), in order; return the new parents."""
        width, length = self._search.beam, len(self.open[0].ids) + 1
        extended: list[Hypothesis] = []
        parents = []
        for rank, (total, parent, token) in enumerate(candidates):
            if len(extended) == width or total == -math.inf:
                break
            ids = self.open[parent].ids
            if token == self._search.eos_id and may_end:
                if rank < width:
                    self._finish(Hypothesis(ids, total), length)
            else:
                extended.append(Hypothesis([*ids, token], total))
                parents.append(parent)
        if self._is_done(extended, length):
            extended = []
        elif length == self._max_new:
            for hypothesis in extended:
                self._finish(hypothesis, length)
            extended = []
        self.open = extended
        return parents if extended else []

    def _rank(self, hypothesis: Hypothesis, length: int) -> float:
        return float(hypothesis.log_probability / length**self._search.length_penalty)

    def _finish(self, hypothesis: Hypothesis, length: int) -> None:
        entry = self._rank(hypothesis, length), hypothesis
        bisect.insort(self._finished, entry, key=lambda entry: -entry[0])

    def _is_done(self, extended: list[Hypothesis], length: int) -> bool:
        """Stop once `beam` hypotheses have finished and no open one outranks those to return."""
        if len(self._finished) < self._search.beam or not extended:
            return not extended
        return self._rank(extended[0], length) <= self._finished[self._search.samples - 1][0]

    def best(self) -> list[Hypothesis]:
        found = [hypothesis for _, hypothesis in self._finished]
        # A tiny vocabulary or length limit can leave fewer than were asked for.
        return (found + found[-1:] * self._search.samples)[: self._search.samples]


def _ranked(log_probs: Tensor, beams: Sequence[_Beam], width: int) -> Iterable[tuple[Any, ...]]:
    """Return each row's best extensions, best first: their totals, parents and tokens."""
    # One more than the beam size, since one of each hypothesis's may be <eos>.
    values, ids = (each.cpu() for each in best_tokens(log_probs, width + 1))
    sums = [[h.log_probability for h in beam.open] + [-math.inf] * width for beam in beams]
    so_far = torch.tensor([row[: values.size(1)] for row in sums], dtype=torch.float64)
    totals = (so_far[:, :, None] + values).flatten(1)
    if width > _WIDEST_SHARED_BEAM:
        totals, places = totals.topk(min(2 * width, totals.size(1)))
    else:
        totals, places = (
            each[:, : 2 * width] for each in totals.sort(stable=True, descending=True)
        )
    found = totals, places // values.size(2), ids.flatten(1).gather(1, places)
    return zip(*(each.tolist() for each in found), strict=True)


def beam_search(
    transformer: Transformer, prompts: Sequence[Prompt], search: Search
) -> list[list[Hypothesis]]:
    decoder = Decoder(transformer, prompts, search)
    active = beams = [_Beam(prompt, search) for prompt in prompts]
    while True:
        rows, tokens, parents = [], [], []
        ranked = _ranked(decoder.log_probs(), active, search.beam)
        for row, (beam, candidates) in enumerate(zip(active, ranked, strict=True)):
            if chosen := beam.extend(zip(*candidates, strict=True), may_end=decoder.may_end):
                padding = [0] * (search.beam - len(chosen))  # a tiny vocabulary may not fill a beam
                rows.append(row)
                tokens.append([hypothesis.ids[-1] for hypothesis in beam.open] + padding)
                parents.append(chosen + padding)
        if not rows:
            return [beam.best() for beam in beams]
        active = [active[row] for row in rows]
        decoder.keep(rows)
        decoder.advance(*torch.tensor([tokens, parents], device=transformer.device))


def plan_search(options: GenerateOptions, task: "Task", default_beam: int = 0) -> Search:
    """Return the decoding settings. `default_beam` applies unless sampling or greedy is asked."""
    undecided = options.temperature is None and not options.asks_for_sampling
    fallback = max(default_beam, options.num_samples) if default_beam and undecided else 0
    if not options.beam and fallback > MOST_BEAM:
        raise OptionError(f"a beam holds at most {MOST_BEAM:,} outputs. Sample with --temperature.")
    tokenizer, ensemble = task.tokenizer, []
    if options.ensemble:
        from xlm.inference.ensemble import partners_of  # it opens checkpoints, which import tasks

        ensemble = partners_of(task, options.ensemble)
    return Search(
        eos_id=tokenizer.eos_id,
        banned=[i for i in tokenizer.controls.values() if i != tokenizer.eos_id],
        min_new=options.min_new_tokens,
        samples=options.num_samples,
        repetition_penalty=options.repetition_penalty,
        temperature=DEFAULT_TEMPERATURE if options.temperature is None else options.temperature,
        top_k=options.top_k or 0,
        top_p=options.top_p or 1.0,
        beam=options.beam or fallback,
        length_penalty=options.length_penalty,
        no_repeat_ngram=options.no_repeat_ngram or 0,
        ensemble=ensemble,
    )


def generate(
    transformer: Transformer, prompts: Sequence[Prompt], search: Search, batch_size: int
) -> list[list[Hypothesis]]:
    """Generate `search.samples` hypotheses for each prompt."""
    limits = (each.config.positions for each in (transformer, *search.ensemble))
    if limit := min(filter(None, limits), default=0):  # the last new token needs no position
        prompts = [
            dataclasses.replace(p, max_new=min(p.max_new, limit + 1 - len(p.ids))) for p in prompts
        ]
    if search.beam > _WIDEST_SHARED_BEAM:
        batch_size = min(batch_size, max(1, _WIDE_BEAM_ROWS // search.beam))
    if search.beam:
        return in_batches(prompts, batch_size, lambda rows: beam_search(transformer, rows, search))
    count = search.samples
    copies = [dataclasses.replace(p, seed=p.seed + n) for p in prompts for n in range(count)]
    found = in_batches(copies, batch_size, lambda rows: sample(transformer, rows, search))
    return [found[start : start + count] for start in range(0, len(found), count)]
