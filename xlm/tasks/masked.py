"""The masked language model: BERT's masking, and filling <mask>."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.config import GenerateOptions, TrainOptions
from xlm.decoding.filling import Ranking, encode_masked, fill_text, rank_masks
from xlm.decoding.prompts import Prompt
from xlm.errors import OptionError
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Output, Request
from xlm.tasks.defaults import AutoRules
from xlm.text.tokenizer import MASK, Tokenizer

VALIDATION_RATE = 0.15


def _spread(draws: Tensor, rate: float) -> Tensor:
    """Choose `rate` of the uniform `draws`, but after a chosen one only as often as in validation.

    This samples a Markov chain along the last axis, without a loop: a draw between the two
    transition probabilities reverses the previous choice, and any other decides by itself.
    """
    after_chosen = max(min(rate, VALIDATION_RATE), 2 - 1 / rate)  # over a half, some must touch
    after_other = rate * (1 - after_chosen) / (1 - rate)
    steps = torch.arange(draws.size(-1))
    decided = (steps * ((draws < after_chosen) | (draws >= after_other))).cummax(-1).values
    return (draws < rate).gather(-1, decided) ^ ((steps - decided) % 2 == 1)


class Masker:
    """Of the chosen tokens 80% become <mask>, 10% a random token and 10% stay."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._mask_id = tokenizer.mask_id
        self._is_ordinary = torch.ones(len(tokenizer), dtype=torch.bool)
        self._is_ordinary[list(tokenizer.controls.values())] = False
        self._ordinary = self._is_ordinary.nonzero()[:, 0]

    def __call__(
        self,
        tokens: Tensor,
        rate: float,
        rng: torch.Generator | None,
        weights: Tensor | None = None,
        spread: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets. Special tokens are never masked or substituted in.

        With `weights` [vocabulary], tokens are drawn in proportion to them, without replacement.
        Otherwise, `spread` keeps most of the chosen tokens apart.
        """
        eligible = self._is_ordinary[tokens]
        draws, kinds = torch.rand(2, *tokens.shape, generator=rng)
        apart = _spread(draws, rate) if spread and weights is None else None
        draws = draws.masked_fill(~eligible, 1)
        if weights is not None:  # exponential waiting times, as ranks among the eligible
            waits = -(-draws).log1p() / weights[tokens]
            draws = waits.flatten().argsort().argsort().view_as(tokens) / eligible.sum()
        # The lowest draw is always masked, so that even a batch of one word has a target.
        chosen = eligible & ((draws < rate if apart is None else apart) | (draws == draws.min()))
        random = self._ordinary[torch.randint(len(self._ordinary), tokens.shape, generator=rng)]
        replaced = torch.where(kinds < 0.8, self._mask_id, torch.where(kinds < 0.9, random, tokens))
        return torch.where(chosen, replaced, tokens), torch.where(chosen, tokens, NO_TARGET)


def split_pair(prompt: str) -> tuple[str, str] | None:
    # A tab is hard to type in a shell, so <TAB> is accepted too.
    first, tab, second = prompt.replace("<TAB>", "\t").partition("\t")
    return (first.strip(), second.strip()) if tab else None


class MaskingTask(Task):
    """The base class of the tasks that mask tokens: MLM and TLM."""

    exports_as = "masked"
    _can_spread = False  # in TLM, nearby context would lessen the need to read the translation

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        if options.bidirectional is False:
            raise OptionError(
                "masked tasks are always bidirectional. Leave out --no-bidirectional, "
                "or use --task causal."
            )

    @property
    def learns_masks(self) -> bool:
        return True

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.tokenizer)

    @cached_property
    def _mask_weights(self) -> Tensor | None:
        if not self.options.mask_alpha:
            return None
        if self.languages.counts is None:
            raise OptionError("mask_alpha needs the token counts that xlm.train takes.")
        return self.languages.counts.sum(0).clamp(min=1) ** -self.options.mask_alpha

    def mask(self, tokens: Tensor, rng: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Return inputs and targets: at --mask-rate in training, uniformly at 15% otherwise."""
        if self.training:
            spread = self._can_spread and self.options.spread_masks
            return self._masker(tokens, self.options.mask_rate, rng, self._mask_weights, spread)
        return self._masker(tokens, VALIDATION_RATE, rng)

    def with_a_mask(self, text: str) -> str:
        """Replace the longest single-token word of `text` with <mask>, or else one character."""
        words = text.replace("\t", " ").split(" ")
        whole = [i for i, word in enumerate(words) if len(self.tokenizer.encode(word)) == 1]
        if not whole:
            return text[: len(text) // 2] + MASK + text[len(text) // 2 + 1 :]
        words[max(whole, key=lambda i: len(words[i]))] = MASK
        return " ".join(words)

    def filled(
        self, texts: Sequence[str], prompts: Sequence[Sequence[Prompt]], options: GenerateOptions
    ) -> list[list[Output]]:
        """Fill the masks of each text. Its `prompts` contain those masks, in order."""
        options.refuse_ensemble("fill masks")
        if options.num_samples > 1:
            raise OptionError(
                "masks are filled with the likeliest tokens, not sampled. "
                "Use --candidates N instead of --num-samples."
            )
        flat = [prompt for some in prompts for prompt in some]
        count, rows = options.candidates, options.batch_size
        ranked = iter(rank_masks(self.transformer, self.tokenizer, flat, count, rows))
        outputs = []
        for text, some in zip(texts, prompts, strict=True):
            rankings: list[Ranking] = [ranking for _ in some for ranking in next(ranked)]
            details = dataclasses.asdict(fill_text(self.tokenizer, text, rankings))
            outputs.append([Output(details.pop("text"), details)])
        return outputs


class MaskedLM(MaskingTask):
    usage = f'fill masks (--prompt "The {MASK} is here.")'
    _can_spread = True

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> AutoRules:
        # An update has few targets, so it gains sooner from more tokens.
        return AutoRules(large_batch_from=2e6, spread_masks=True, count_init=True)

    def describe(self) -> str:
        return f"{self.options.mask_rate:.0%} of tokens are predicted (15% in validation)"

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        (window,), (language,) = sides, languages
        if self.tokenizer.splitter.frame:
            pad_id = self.tokenizer.pad_id
            rows = [torch.tensor(self._framed(row[row != pad_id].tolist())) for row in window]
            window = pad_sequence(rows, batch_first=True, padding_value=pad_id)
        return [self._batch(*self.mask(window, rng), language)]

    def _batch(self, tokens: Tensor, targets: Tensor, language: str) -> Batch:
        segments = self.segments(tokens, language)
        return Batch(f"masked/{language}", tokens, targets, self.prefix(tokens), segments=segments)

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        line = self.line_in(sides[0])
        return Example(self.with_a_mask(line), line)

    @classmethod
    def job(cls, prompt: str, options: GenerateOptions) -> str | None:
        return "fill masks" if MASK in prompt and not split_pair(prompt) else None

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        prompts = []
        for request in requests:
            text = request.text if self.verbatim else request.text.strip()
            ids = encode_masked(self.tokenizer, text, self.continues_line)
            segment = self.segment(self.language_of(ids, options))
            windows = [window for window in self._windows(ids) if self.tokenizer.mask_id in window]
            prompts.append([Prompt(w, segments=[segment] * len(w)) for w in windows])
        return self.filled([request.text for request in requests], prompts, options)

    def _framed(self, ids: list[int]) -> list[int]:
        """Wrap a window in an imported model's special tokens, which replace <eos> at its ends."""
        frame, eos = self.frame, [self.tokenizer.eos_id]
        if frame.opening and ids[:1] == eos:
            ids = ids[1:]
        if frame.closing and ids[-1:] == eos:
            ids = ids[:-1]
        return [*frame.opening, *ids, *frame.closing]

    def _windows(self, ids: list[int]) -> list[list[int]]:
        """Add the special tokens, and split a text longer than the context into equal windows."""
        if self.tokenizer.splitter.frame is None:
            ids = self.opening() + ids + self.opening()
        parts = -(-len(ids) // (self.context - len(self._framed([]))))
        cut = (ids[len(ids) * n // parts : len(ids) * (n + 1) // parts] for n in range(parts))
        return list(map(self._framed, cut))

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        """Return batches for the pseudo-log-likelihood: each token is masked in turn."""
        if split_pair(text):
            return None
        text = text if self.verbatim else text.strip()
        ids = self.tokenizer.encode(text, continued=self.continues_line)
        controls = torch.tensor([self.tokenizer.eos_id, *self.frame.opening])
        language, batches = self.language_of(ids, options), []
        for window in map(torch.tensor, self._windows(ids)):
            hidden = torch.eye(len(window), dtype=torch.bool)[~torch.isin(window, controls)]
            tokens = torch.where(hidden, self.tokenizer.mask_id, window)
            if len(tokens):
                batches.append(
                    self._batch(tokens, torch.where(hidden, window, NO_TARGET), language)
                )
        return batches
