"""Autoregressive decoding: greedy, sampling and beam search.

`plan_search` turns a user's options into a `Search`, and `generate` carries it out. Each prompt has
its own random seed and stops on its own, so batching changes no output.
"""

import bisect
import dataclasses
import functools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xlm.config import GenerateOptions
from xlm.config.inference import DEFAULT_TEMPERATURE, MOST_BEAM
from xlm.decoding.pointer import Draft, Pointer
from xlm.decoding.prompts import Prompt, in_batches
from xlm.decoding.states import WIDEST_SHARED_BEAM, CachedState, read_prompts
from xlm.errors import OptionError
from xlm.nn.ops import to_device
from xlm.nn.shapes import pads_shapes
from xlm.nn.transformer import Transformer
from xlm.text.tokenizer import Tokenizer

_WIDE_BEAM_ROWS = 512  # Wide beams' hypotheses have a cache each, so a batch holds only this many.
_REPEAT_PENALTY = -1e4  # A blocked n-gram's is finite, as nothing else may be left to write.
_WANTED_REPEAT = 0.2  # A draft that gives a token this probability may repeat an n-gram with it.
_LOWEST_TEMPERATURE = 1e-200  # Dividing by it stays finite in float64.
_VOCABULARY_BLOCK = 64  # tokens; see `best_tokens`
_FEW_SCORES = 2**14  # With fewer, the extra calls of `best_tokens` cost more than they save.
# Reading a CUDA card's tokens waits for it, so it writes this many first. A row that has ended
# meanwhile goes on, and the rest of it is ignored.
_CUDA_STEPS_PER_READ = 8

# An extension of a hypothesis: the total log-probability, the parent's index, and the new token.
Extension = tuple[float, int, int]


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
    # A translator's lexicon: it drafts what follows each of a batch's prompts.
    drafts: Callable[[Sequence[Prompt]], Sequence[Draft]] | None = None
    draft_weight: float = 0.0  # against that of the models, from 0 to 1
    coverage_penalty: float = 0.0  # for each word of a draft that is left out


class Hypothesis(NamedTuple):
    ids: list[int]  # without the closing <eos>
    log_probability: float  # includes that of <eos>, if it was generated


def plan_search(
    options: GenerateOptions,
    tokenizer: Tokenizer,
    ensemble: Sequence[Transformer] = (),
    default_beam: int = 0,
) -> Search:
    """Return the decoding settings. `default_beam` applies unless sampling or greedy is asked."""
    beam = options.beam or 0
    leaves_it_open = options.temperature is None and not options.asks_for_sampling
    if not beam and default_beam and leaves_it_open:
        beam = max(default_beam, options.num_samples)
        if beam > MOST_BEAM:
            raise OptionError(
                f"a beam holds at most {MOST_BEAM:,} outputs. Sample with --temperature."
            )
    return Search(
        eos_id=tokenizer.eos_id,
        banned=[i for i in tokenizer.controls.values() if i != tokenizer.eos_id],
        min_new=options.min_new_tokens,
        samples=options.num_samples,
        repetition_penalty=options.repetition_penalty,
        temperature=DEFAULT_TEMPERATURE if options.temperature is None else options.temperature,
        top_k=options.top_k or 0,
        top_p=options.top_p or 1.0,
        beam=beam,
        length_penalty=options.length_penalty,
        no_repeat_ngram=options.no_repeat_ngram or 0,
        ensemble=ensemble,
    )


def generate(
    transformer: Transformer, prompts: Sequence[Prompt], search: Search, batch_size: int
) -> list[list[Hypothesis]]:
    """Generate `search.samples` hypotheses for each prompt."""
    prompts = [within_positions(prompt, [transformer, *search.ensemble]) for prompt in prompts]
    if search.beam:
        if search.beam > WIDEST_SHARED_BEAM:
            batch_size = min(batch_size, max(1, _WIDE_BEAM_ROWS // search.beam))
        search_batch = functools.partial(beam_search, transformer, search=search)
        return in_batches(prompts, batch_size, search_batch)

    # Each sample is a copy of its prompt, with a seed of its own.
    copies = []
    for prompt in prompts:
        for number in range(search.samples):
            copies.append(dataclasses.replace(prompt, seed=prompt.seed + number))
    samples = in_batches(copies, batch_size, functools.partial(sample, transformer, search=search))
    starts = range(0, len(samples), search.samples)
    return [samples[start : start + search.samples] for start in starts]


def within_positions(prompt: Prompt, models: Sequence[Transformer]) -> Prompt:
    for model in models:
        if model.config.positions:
            # The last new token is never read, so it needs no position.
            room = model.config.positions - len(prompt.ids) + 1
            prompt = dataclasses.replace(prompt, max_new=min(prompt.max_new, room))
    return prompt


class Decoder:
    """Incremental decoding: the next token's log-probabilities, under the search's constraints."""

    def __init__(self, transformer: Transformer, prompts: Sequence[Prompt], search: Search) -> None:
        self.steps = 0
        self._search = search
        # Where the tokens are chosen. The search's shapes change at every step.
        self.device = transformer.device
        if pads_shapes(self.device):
            self.device = torch.device("cpu")
        self._states = []
        for model in (transformer, *search.ensemble):
            self._states.append(read_prompts(model, prompts, search.beam or 1, search.window))
        self._read_logits()
        self.steps_per_read = 1
        is_cached = all(isinstance(state, CachedState) for state in self._states)
        if self.device.type == "cuda" and is_cached:
            self.steps_per_read = _CUDA_STEPS_PER_READ

        vocab_size = self._logits[0].size(-1)  # An adapter's own tokens may have no logits.
        banned = [i for i in search.banned if i < vocab_size]
        self._banned = self.indices(banned)
        self._bias = None  # [rows, 1, vocabulary]
        if search.bias is not None:
            bias = search.bias[:vocab_size].repeat(len(prompts), 1, 1)
            for row, prompt in enumerate(prompts):
                bias[row, 0, list(prompt.spared)] = 0
            self._bias = to_device(bias, self.device)
        self._min_new = [prompt.min_new for prompt in prompts]

        self._pointer = None
        if search.drafts:
            drafts = search.drafts(prompts)
            self._pointer = Pointer(
                drafts, search.draft_weight, search.coverage_penalty, search.eos_id, self.device
            )

        self._written: Tensor | None = None  # [rows, hypotheses, steps]
        if search.no_repeat_ngram:
            self._written = self._banned.new_empty(len(prompts), 1, 0)
        self._source_repeats: Tensor | None = None
        if search.no_repeat_ngram and not search.drafts:
            repeats = _source_repeats(prompts, search.no_repeat_ngram)
            self._source_repeats = self.indices(repeats) if any(repeats) else None
        self._is_repeat: Tensor | None = None  # [rows, hypotheses, vocabulary]
        if search.repetition_penalty != 1:
            self._is_repeat = torch.zeros_like(self._logits[0], dtype=torch.bool)
            for row, prompt in enumerate(prompts):
                if not prompt.may_copy:
                    ids = [i for i in prompt.ids[prompt.prefix :] if i < vocab_size]
                    self._is_repeat[row, 0, ids] = True

    def _read_logits(self) -> None:
        self._logits = [state.logits().to(self.device) for state in self._states]

    def indices(self, values: Sequence[Any]) -> Tensor:
        """Return `values` on the device, without waiting for it."""
        return to_device(torch.tensor(values, dtype=torch.long), self.device)

    @property
    def may_end(self) -> bool:
        return self.steps >= self._search.min_new

    def log_probs(self) -> Tensor:
        """Return [rows, hypotheses, vocabulary]. It overwrites the logits: call it once a step."""
        by_model = [self._penalized_log_probs(logits) for logits in self._logits]
        log_probs = by_model[0]
        if len(by_model) > 1:
            log_probs = torch.stack(by_model).logsumexp(0) - math.log(len(by_model))
        if self._pointer is not None:
            self._pointer.mix(log_probs)
        log_probs.index_fill_(-1, self._banned, -torch.inf)
        self._forbid_early_ends(log_probs)
        self._block_repeated_ngrams(log_probs)
        return log_probs

    def _penalized_log_probs(self, logits: Tensor) -> Tensor:
        if self._is_repeat is not None:
            self._is_repeat[..., self._search.eos_id] = False
            # Whatever its sign, a repeat's logit must go down.
            penalty = self._search.repetition_penalty
            factors = torch.where(logits > 0, 1 / penalty, penalty)
            logits = torch.where(self._is_repeat, logits * factors, logits)
        if self._bias is not None:
            logits += self._bias
        return torch.log_softmax(logits, -1, out=logits)

    def _forbid_early_ends(self, log_probs: Tensor) -> None:
        if not self.may_end and not self._search.runs_on:
            log_probs[..., self._search.eos_id] = -torch.inf
            return
        too_short = [row for row, min_new in enumerate(self._min_new) if self.steps < min_new]
        if too_short:
            log_probs[..., self._search.eos_id].index_fill_(0, self.indices(too_short), -torch.inf)

    def _block_repeated_ngrams(self, log_probs: Tensor) -> None:
        size = self._search.no_repeat_ngram
        if self._written is None or self.steps < size:
            return
        ngrams = self._written.unfold(2, size, 1)  # [rows, hypotheses, n-grams, size]
        # An n-gram would come again if it begins as the text now ends.
        would_repeat = (ngrams[..., :-1] == ngrams[:, :, -1:, 1:]).all(-1)
        if self._pointer is not None:  # The source may repeat itself.
            would_repeat &= self._pointer.probabilities(ngrams[..., -1]) < _WANTED_REPEAT
        elif self._source_repeats is not None:
            repeats = self._source_repeats[:, None]  # [rows, 1, repeats, size + 1]
            is_next = (repeats[..., :-2] == ngrams[:, :, -1:, 1:]).all(-1)
            # [rows, hypotheses, n-grams, repeats]
            is_same = would_repeat[..., None] & (ngrams[..., -1:] == repeats[:, :, None, :, -2])
            is_owed = is_next & (is_same.sum(2) < repeats[..., -1])
            would_repeat &= ~(is_same & is_owed[:, :, None]).any(-1)
        penalties = torch.where(would_repeat, _REPEAT_PENALTY, 0.0).to(log_probs.dtype)
        log_probs.scatter_add_(2, ngrams[..., -1], penalties)

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these rows of the batch."""
        if len(rows) == len(self._min_new):
            return
        indices = self.indices(rows)
        self._min_new = [self._min_new[row] for row in rows]
        if self._bias is not None:
            self._bias = self._bias[indices]
        if self._source_repeats is not None:
            self._source_repeats = self._source_repeats[indices]
        if self._is_repeat is not None:
            self._is_repeat = self._is_repeat[indices]
        if self._written is not None:
            self._written = self._written[indices]
        if self._pointer is not None:
            self._pointer.keep(indices)
        for state in self._states:
            state.keep(indices)

    def advance(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Append `tokens` [rows, hypotheses] to the hypotheses `parents`, and run one step."""

        def inherited(history: Tensor) -> Tensor:
            return history if parents is None else history.take_along_dim(parents[:, :, None], 1)

        if self._is_repeat is not None:
            self._is_repeat = inherited(self._is_repeat).scatter_(2, tokens[:, :, None], True)
        if self._written is not None and self.steps == 0:
            self._written = tokens[:, :, None]
        elif self._written is not None:
            self._written = torch.cat([inherited(self._written), tokens[:, :, None]], 2)
        if self._pointer is not None:
            self._pointer.advance(tokens, parents)
        self.steps += 1
        for state in self._states:
            state.advance(tokens, parents)
        self._read_logits()


def _source_repeats(prompts: Sequence[Prompt], size: int) -> list[list[list[int]]]:
    """Return the n-grams that each prompt's source repeats, each followed by its count."""
    rows = []
    for prompt in prompts:
        source = prompt.ids[: prompt.prefix]
        counts = Counter(zip(*(source[start:] for start in range(size)), strict=False))
        rows.append([[*ngram, count] for ngram, count in counts.items() if count > 1])
    width = max(map(len, rows))
    return [row + [[0] * (size + 1)] * (width - len(row)) for row in rows]


def best_tokens(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `topk` along the last axis, with at most `count` results.

    On a CPU, `amax` is vectorized while `topk` and `argmax` are not. So this first finds the best
    blocks of the vocabulary, which must contain the best tokens.
    """
    *leading, vocab_size = log_probs.shape
    # The blocks pay off if they leave at most a quarter of the vocabulary to search.
    blocks_are_few = 4 * count * _VOCABULARY_BLOCK <= vocab_size
    if not (log_probs.is_cpu and log_probs.numel() >= _FEW_SCORES and blocks_are_few):
        if count == 1:
            return log_probs.max(-1, keepdim=True)
        return log_probs.topk(min(count, vocab_size))

    divisible = vocab_size - vocab_size % _VOCABULARY_BLOCK
    block_maxima = log_probs[..., :divisible].unflatten(-1, (-1, _VOCABULARY_BLOCK)).amax(-1)
    block_starts = block_maxima.topk(count).indices * _VOCABULARY_BLOCK
    ids_in_blocks = (block_starts[..., None] + torch.arange(_VOCABULARY_BLOCK)).flatten(-2)
    leftover_ids = torch.arange(divisible, vocab_size).expand(*leading, -1)
    ids = torch.cat([ids_in_blocks, leftover_ids], -1)
    values, indices = log_probs.gather(-1, ids).topk(count)
    return values, ids.gather(-1, indices)


# Greedy decoding and sampling


def sample(transformer: Transformer, prompts: Sequence[Prompt], search: Search) -> list[Hypothesis]:
    """Write one continuation of each prompt."""
    decoder = Decoder(transformer, prompts, search)
    rngs = [random.Random(prompt.seed) for prompt in prompts]
    written: list[list[int]] = [[] for _ in prompts]
    totals = [0.0] * len(prompts)
    active = list(range(len(prompts)))  # the prompt of each row
    while True:
        steps_left = max(prompts[index].max_new for index in active) - decoder.steps
        steps = min(decoder.steps_per_read, steps_left)
        scores, tokens = _write(decoder, steps, [rngs[index] for index in active], search)

        unfinished_rows = []
        choices = zip(active, tokens.tolist(), scores.tolist(), strict=True)
        for row, (index, row_tokens, row_scores) in enumerate(choices):
            ids = written[index]
            for token, score in zip(row_tokens, row_scores, strict=True):
                totals[index] += score
                if token == search.eos_id and len(ids) >= search.min_new:
                    break
                ids.append(token)
                if len(ids) >= prompts[index].max_new:
                    break
            else:
                unfinished_rows.append(row)

        if not unfinished_rows:
            return [Hypothesis(ids, total) for ids, total in zip(written, totals, strict=True)]
        if len(unfinished_rows) < len(active):
            decoder.keep(unfinished_rows)
            tokens = tokens[decoder.indices(unfinished_rows)]
            active = [active[row] for row in unfinished_rows]
        decoder.advance(tokens[:, -1:])


def _write(
    decoder: Decoder, steps: int, rngs: Sequence[random.Random], search: Search
) -> tuple[Tensor, Tensor]:
    """Return the next scores and tokens [rows, steps]. The decoder has yet to read the last."""
    scores, tokens = _next_tokens(decoder, rngs, search)
    for _ in range(steps - 1):
        decoder.advance(tokens[:, -1:])
        next_scores, next_tokens = _next_tokens(decoder, rngs, search)
        scores = torch.cat([scores, next_scores], 1)
        tokens = torch.cat([tokens, next_tokens], 1)
    return scores, tokens


def _next_tokens(
    decoder: Decoder, rngs: Sequence[random.Random], search: Search
) -> tuple[Tensor, Tensor]:
    """Return scores and tokens [rows, 1]: the best, or samples by each row's own generator."""
    log_probs = decoder.log_probs()[:, 0]
    if search.temperature == 0:
        return best_tokens(log_probs, 1)
    uniform = torch.tensor([rng.random() for rng in rngs], dtype=torch.float64)
    tokens = choose(log_probs, to_device(uniform, decoder.device), search)[:, None]
    return log_probs.gather(1, tokens), tokens


def choose(log_probs: Tensor, uniform: Tensor, search: Search) -> Tensor:
    """Sample a token per row by inverting its CDF at `uniform` [rows], after top-k and top-p."""
    ids = None
    if search.top_k or search.top_p < 1:
        log_probs, ids = best_tokens(log_probs, search.top_k or log_probs.size(-1))
    probs = (log_probs.double() / max(search.temperature, _LOWEST_TEMPERATURE)).softmax(-1)
    if search.top_p < 1:
        likelier_mass = probs.cumsum(-1) - probs
        probs = probs.where(likelier_mass < search.top_p, 0)
    cumulative = probs.cumsum(-1)
    picks = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    if ids is not None:
        picks = ids.gather(1, picks)
    return picks[:, 0]


# Beam search


def beam_search(
    transformer: Transformer, prompts: Sequence[Prompt], search: Search
) -> list[list[Hypothesis]]:
    """Return the `search.samples` best continuations of each prompt."""
    decoder = Decoder(transformer, prompts, search)
    beams = [_Beam(prompt, search) for prompt in prompts]
    active = beams
    while True:
        unfinished_rows = []
        tokens = []
        parents = []
        extensions = _best_extensions(decoder.log_probs(), active, search.beam)
        for row, beam in enumerate(active):
            beam_parents = beam.extend(extensions[row], may_end=decoder.may_end)
            if not beam.open:
                continue
            padding = [0] * (search.beam - len(beam.open))  # A tiny vocabulary may not fill a beam.
            unfinished_rows.append(row)
            tokens.append([hypothesis.ids[-1] for hypothesis in beam.open] + padding)
            parents.append(beam_parents + padding)

        if not unfinished_rows:
            return [beam.best() for beam in beams]
        active = [active[row] for row in unfinished_rows]
        decoder.keep(unfinished_rows)
        decoder.advance(decoder.indices(tokens), decoder.indices(parents))


class _Beam:
    """The beam search state of one prompt: its open and finished hypotheses."""

    def __init__(self, prompt: Prompt, search: Search) -> None:
        self.open = [Hypothesis([], 0.0)]
        self._finished: list[tuple[float, Hypothesis]] = []  # with their scores, best first
        self._max_new = prompt.max_new
        self._search = search

    def extend(self, extensions: Iterable[Extension], *, may_end: bool) -> list[int]:
        """Take the best `extensions`, and return the parents of the hypotheses now open."""
        size = self._search.beam
        length = len(self.open[0].ids) + 1
        extended: list[Hypothesis] = []
        parents = []
        for rank, (total, parent, token) in enumerate(extensions):
            if len(extended) == size or total == -math.inf:
                break
            ids = self.open[parent].ids
            if token != self._search.eos_id or not may_end:
                extended.append(Hypothesis([*ids, token], total))
                parents.append(parent)
            elif rank < size:  # An ending counts only if it would have stayed in the beam.
                self._finish(Hypothesis(ids, total), length)

        self.open = []
        if not extended or self._is_settled(extended[0], length):
            return []
        if length == self._max_new:
            for hypothesis in extended:
                self._finish(hypothesis, length)
            return []
        self.open = extended
        return parents

    def best(self) -> list[Hypothesis]:
        best = [hypothesis for _, hypothesis in self._finished[: self._search.samples]]
        # A tiny vocabulary or length limit can leave fewer than were asked for.
        return best + best[-1:] * (self._search.samples - len(best))

    def _score(self, hypothesis: Hypothesis, length: int) -> float:
        return float(hypothesis.log_probability / length**self._search.length_penalty)

    def _finish(self, hypothesis: Hypothesis, length: int) -> None:
        entry = (self._score(hypothesis, length), hypothesis)
        bisect.insort(self._finished, entry, key=lambda entry: -entry[0])

    def _is_settled(self, best_open: Hypothesis, length: int) -> bool:
        """Stop once `beam` hypotheses have finished and no open one outranks those to return."""
        if len(self._finished) < self._search.beam:
            return False
        lowest_returned_score, _ = self._finished[self._search.samples - 1]
        return self._score(best_open, length) <= lowest_returned_score


def _best_extensions(
    log_probs: Tensor, beams: Sequence[_Beam], size: int
) -> list[Iterable[Extension]]:
    """Return each beam's best extensions, best first."""
    # One more than the beam's size, since one of each hypothesis's may be <eos>.
    scores, ids = best_tokens(log_probs, size + 1)
    _, hypotheses, tokens_each = scores.shape
    so_far = []
    for beam in beams:
        padding = [-math.inf] * (hypotheses - len(beam.open))
        so_far.append([hypothesis.log_probability for hypothesis in beam.open] + padding)
    totals = (torch.tensor(so_far, dtype=torch.float64)[:, :, None] + scores.cpu()).flatten(1)

    # Twice the size are enough: at most half of them end a hypothesis.
    count = min(2 * size, totals.size(1))
    if size > WIDEST_SHARED_BEAM:
        totals, places = totals.topk(count)
    else:
        # A stable sort breaks ties alike on every machine, but is too slow for a wide beam.
        totals, places = totals.sort(stable=True, descending=True)
        totals = totals[:, :count]
        places = places[:, :count]
    parents = places // tokens_each
    tokens = ids.cpu().flatten(1).gather(1, places)
    rows = zip(totals.tolist(), parents.tolist(), tokens.tolist(), strict=True)
    return [zip(*row, strict=True) for row in rows]
