"""The masked language model: BERT's masking, and filling <mask>."""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.config import GenerateOptions, TrainOptions
from xlm.decoding.filling import Filled, Ranking, encode_masked, fill_text, rank_masks
from xlm.decoding.prompts import Prompt
from xlm.errors import OptionError
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Output, Request, example_line
from xlm.tasks.defaults import AutoRules
from xlm.tasks.lengths import equal_windows
from xlm.text.tokenizer import MASK, Tokenizer

FILL = "fill masks"

# BERT's rate. Every run validates at it, whatever its --mask-rate, so that losses compare.
VALIDATION_RATE = 0.15
# Real text has no <mask>, so as in BERT some chosen tokens are left, or swapped for a random one.
_MASKED_SHARE = 0.8
_RANDOM_SHARE = 0.1


class Masker:
    """Chooses the tokens to predict. Of those 80% become <mask>, 10% a random one, and 10% stay."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._mask_id = tokenizer.mask_id
        # Special tokens are never masked, nor substituted in.
        self._is_ordinary = torch.ones(len(tokenizer), dtype=torch.bool)
        self._is_ordinary[list(tokenizer.controls.values())] = False
        self._ordinary_ids = self._is_ordinary.nonzero()[:, 0]

    def __call__(
        self,
        tokens: Tensor,
        rate: float,
        rng: torch.Generator | None,
        weights: Tensor | None = None,
        spread: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets, both [rows, time].

        With `weights` [vocabulary], tokens are drawn in proportion to them, without replacement.
        Otherwise, `spread` keeps most of the chosen tokens apart.
        """
        choice_draws, replacement_draws = torch.rand(2, *tokens.shape, generator=rng)
        is_chosen = self._choose(tokens, choice_draws, rate, weights, spread)

        picks = torch.randint(len(self._ordinary_ids), tokens.shape, generator=rng)
        is_masked = is_chosen & (replacement_draws < _MASKED_SHARE)
        is_changed = is_chosen & (replacement_draws < _MASKED_SHARE + _RANDOM_SHARE)
        replacements = torch.where(is_masked, self._mask_id, self._ordinary_ids[picks])
        inputs = torch.where(is_changed, replacements, tokens)
        targets = torch.where(is_chosen, tokens, NO_TARGET)
        return inputs, targets

    def _choose(
        self, tokens: Tensor, draws: Tensor, rate: float, weights: Tensor | None, spread: bool
    ) -> Tensor:
        """Return which tokens to predict, given a uniform draw for each."""
        is_eligible = self._is_ordinary[tokens]
        eligible_draws = draws.masked_fill(~is_eligible, 1)
        if weights is not None:
            # Each token waits for an exponential time whose rate is its weight. The first to
            # arrive are a weighted sample without replacement.
            waiting_times = -torch.log1p(-eligible_draws) / weights[tokens]
            ranks = waiting_times.flatten().argsort().argsort().view_as(tokens)
            eligible_draws = ranks / is_eligible.sum()

        if spread and weights is None:
            is_chosen = _choose_apart(draws, rate)
        else:
            is_chosen = eligible_draws < rate
        # The lowest draw is always chosen, so that even a batch of one word has a target.
        return is_eligible & (is_chosen | (eligible_draws == eligible_draws.min()))


def _choose_apart(draws: Tensor, rate: float) -> Tensor:
    """Choose `rate` of the tokens, but one after a chosen token only as often as validation does.

    This is a Markov chain along each row: a token is chosen if its draw is below `after_chosen` or
    `after_other`, depending on the token before it. It is sampled here without a loop.
    """
    after_chosen = max(min(rate, VALIDATION_RATE), 2 - 1 / rate)  # Over a half, some must touch.
    after_other = rate * (1 - after_chosen) / (1 - rate)  # This keeps the overall rate.
    # A draw below both thresholds, or above both, decides by itself. Each draw between them
    # reverses the choice before it, so only their number since the last decisive draw matters.
    is_decisive = (draws < after_chosen) | (draws >= after_other)
    steps = torch.arange(draws.size(-1))
    last_decisive = torch.where(is_decisive, steps, 0).cummax(-1).values
    is_reversed = (steps - last_decisive) % 2 == 1
    return (draws < rate).gather(-1, last_decisive) ^ is_reversed


class MaskingTask(Task):
    """The base class of the tasks that mask tokens: MLM and TLM."""

    exports_as = "masked"
    _can_spread = False  # In TLM, nearby context would lessen the need to read the translation.

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        if options.bidirectional is False:
            raise OptionError(
                "masked tasks are always bidirectional. Leave out --no-bidirectional, "
                "or use --task causal."
            )

    @property
    def learns_masks(self) -> bool:
        """Whether its options let it learn to fill masks in text."""
        return True

    def mask(self, tokens: Tensor, rng: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Return inputs and targets: at --mask-rate in training, uniformly at 15% otherwise."""
        if not self.training:
            return self._masker(tokens, VALIDATION_RATE, rng)
        spread = self._can_spread and self.options.spread_masks
        return self._masker(tokens, self.options.mask_rate, rng, self._mask_weights, spread)

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.tokenizer)

    @cached_property
    def _mask_weights(self) -> Tensor | None:
        """Each token's weight under --mask-alpha, which masks rare tokens more often."""
        if not self.options.mask_alpha:
            return None
        if self.languages.counts is None:
            raise OptionError("mask_alpha needs the token counts that xlm.train takes.")
        counts = self.languages.counts.sum(0).clamp(min=1)  # [vocabulary]
        return counts**-self.options.mask_alpha


class MaskedLM(MaskingTask):
    _can_spread = True

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> AutoRules:
        # An update has few targets, so it gains sooner from more tokens.
        return AutoRules(large_batch_from=2e6, spread_masks=True, count_init=True, topic_share=0.5)

    def describe(self) -> str:
        rate = self.options.mask_rate
        return f"{rate:.0%} of tokens are predicted ({VALIDATION_RATE:.0%} in validation)"

    # Training

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        (windows,) = sides  # [rows, time]
        (language,) = languages
        if self.layout.is_imported:
            pad_id = self.tokenizer.pad_id
            rows = [torch.tensor(self._framed(row[row != pad_id].tolist())) for row in windows]
            windows = pad_sequence(rows, batch_first=True, padding_value=pad_id)
        tokens, targets = self.mask(windows, rng)
        return [self._batch(tokens, targets, language)]

    def _batch(self, tokens: Tensor, targets: Tensor, language: str) -> Batch:
        return Batch(
            name=f"masked/{language}",
            tokens=tokens,
            targets=targets,
            prefix=self.layout.prefix(tokens),
            segments=self.segments(tokens, language),
        )

    def _framed(self, ids: list[int]) -> list[int]:
        """Wrap a window in an imported model's special tokens, which replace <eos> at its ends."""
        frame = self.layout.frame
        eos = [self.tokenizer.eos_id]
        if frame.opening and ids[:1] == eos:
            ids = ids[1:]
        if frame.closing and ids[-1:] == eos:
            ids = ids[:-1]
        return [*frame.opening, *ids, *frame.closing]

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        line = example_line(self.tokenizer.decode(sides[0]))
        return Example(with_a_mask(self.tokenizer, line), expected=line)

    # Inference

    def fill(self, texts: Sequence[str], options: GenerateOptions) -> list[Filled]:
        """Fill the masks of each text."""
        prompts = [self._prompts(text, options) for text in texts]
        return fill_masks(self, texts, prompts, options)

    def _prompts(self, text: str, options: GenerateOptions) -> list[Prompt]:
        """Return the windows of a text that have a mask."""
        if not self.layout.verbatim:
            text = text.strip()
        ids = encode_masked(self.tokenizer, text, self.layout.continues_line)
        segment = self.layout.segment(self.layout.language_of(ids, options))
        prompts = []
        for window in self._windows(ids):
            if self.tokenizer.mask_id in window:
                prompts.append(Prompt(window, segments=[segment] * len(window)))
        return prompts

    def _windows(self, ids: list[int]) -> list[list[int]]:
        """Add the special tokens, and split a text longer than the context into equal windows."""
        if not self.layout.is_imported:
            ids = self.layout.opening() + ids + self.layout.opening()
        frame = self.layout.frame
        room = self.context - len(frame.opening) - len(frame.closing)
        return [self._framed(list(window)) for window in equal_windows(ids, room)]

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        """Return batches for the pseudo-log-likelihood: each token is masked in turn."""
        if split_pair(text):
            return None
        if not self.layout.verbatim:
            text = text.strip()
        ids = self.tokenizer.encode(text, continued=self.layout.continues_line)
        language = self.layout.language_of(ids, options)
        unscored_ids = torch.tensor([self.tokenizer.eos_id, *self.layout.frame.opening])
        batches = []
        for window_ids in self._windows(ids):
            window = torch.tensor(window_ids)
            is_scored = ~torch.isin(window, unscored_ids)
            if is_scored.any():
                is_masked = torch.eye(len(window), dtype=torch.bool)[is_scored]  # [scored, time]
                tokens = torch.where(is_masked, self.tokenizer.mask_id, window)
                targets = torch.where(is_masked, window, NO_TARGET)
                batches.append(self._batch(tokens, targets, language))
        return batches

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        return FILL if MASK in prompt and not split_pair(prompt) else None

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        texts = [request.text for request in requests]
        return [[as_output(filled)] for filled in self.fill(texts, options)]


# What MLM and TLM share in inference


def split_pair(prompt: str) -> tuple[str, str] | None:
    """Return the two sides of `first<TAB>second`, or None for a single text."""
    # A tab is hard to type in a shell, so the five characters <TAB> are accepted too.
    first, tab, second = prompt.replace("<TAB>", "\t").partition("\t")
    if not tab:
        return None
    return first.strip(), second.strip()


@torch.no_grad()
def fill_masks(
    task: Task,
    texts: Sequence[str],
    prompts_by_text: Sequence[Sequence[Prompt]],
    options: GenerateOptions,
) -> list[Filled]:
    """Fill the masks of each text. Its prompts contain those masks, in order."""
    options.refuse_ensemble("fill masks")
    if options.num_samples > 1:
        raise OptionError(
            "masks are filled with the likeliest tokens, not sampled. "
            "Use --candidates N instead of --num-samples."
        )
    all_prompts = list(itertools.chain.from_iterable(prompts_by_text))
    rankings_by_prompt = iter(
        rank_masks(
            task.transformer, task.tokenizer, all_prompts, options.candidates, options.batch_size
        )
    )
    filled_texts = []
    for text, prompts in zip(texts, prompts_by_text, strict=True):
        rankings: list[Ranking] = []
        for _ in prompts:
            rankings += next(rankings_by_prompt)
        filled_texts.append(fill_text(task.tokenizer, text, rankings))
    return filled_texts


def as_output(filled: Filled) -> Output:
    return Output(filled.text, {"candidates": dataclasses.asdict(filled)["candidates"]})


def with_a_mask(tokenizer: Tokenizer, text: str) -> str:
    """Replace the longest single-token word of `text` with <mask>, or else one character."""
    words = text.replace("\t", " ").split(" ")
    single_tokens = [word for word in words if len(tokenizer.encode(word)) == 1]
    if not single_tokens:
        middle = len(text) // 2
        return text[:middle] + MASK + text[middle + 1 :]
    words[words.index(max(single_tokens, key=len))] = MASK
    return " ".join(words)
