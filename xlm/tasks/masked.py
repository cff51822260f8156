"""The masked language model: predict hidden tokens from both sides, and fill <mask>."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from xlm.config import GenerateOptions, TrainOptions
from xlm.errors import OptionError
from xlm.inference.decoder import Prompt
from xlm.inference.filling import Ranking, encode_masked, fill_text, rank_masks
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Output, Request
from xlm.tasks.masking import VALIDATION_RATE, Masker
from xlm.text.tokenizer import MASK


def split_pair(prompt: str) -> tuple[str, str] | None:
    # A tab is hard to type in a shell, so its name does as well.
    first, tab, second = prompt.replace("<TAB>", "\t").partition("\t")
    return (first.strip(), second.strip()) if tab else None


class MaskingTask(Task):
    """What the tasks that hide tokens have in common."""

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        if options.bidirectional is False:
            raise OptionError(
                "masked tasks are always bidirectional. Leave out --no-bidirectional, "
                "or use --task causal."
            )

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.tokenizer)

    def mask(self, tokens: Tensor, rng: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Inputs and targets: at --mask-rate in training mode, at 15% in evaluation mode."""
        rate = self.options.mask_rate if self.training else VALIDATION_RATE
        return self._masker(tokens, rate, rng)

    def filled(
        self, texts: Sequence[str], prompts: Sequence[Sequence[Prompt]], options: GenerateOptions
    ) -> list[list[Output]]:
        """Fill each text, whose masks its prompts hold in order."""
        if options.num_samples > 1:
            raise OptionError(
                "masks are filled with the likeliest tokens, not sampled. "
                "Use --candidates N instead of --num-samples."
            )
        flat = [prompt for some in prompts for prompt in some]
        ranked = iter(
            rank_masks(
                self.transformer, self.tokenizer, flat, options.candidates, options.batch_size
            )
        )
        outputs = []
        for text, some in zip(texts, prompts, strict=True):
            rankings: list[Ranking] = [ranking for _ in some for ranking in next(ranked)]
            details = dataclasses.asdict(fill_text(self.tokenizer, text, rankings))
            outputs.append([Output(details.pop("text"), details)])
        return outputs


class MaskedLM(MaskingTask):
    usage = f'fill masks (--prompt "The {MASK} is here.")'

    def describe(self) -> str:
        return f"{self.options.mask_rate:.0%} of tokens are predicted (15% in validation)"

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        (window,), (language,) = sides, languages
        return [self._batch(*self.mask(window, rng), language)]

    def _batch(self, tokens: Tensor, targets: Tensor, language: str) -> Batch:
        segments = self.segments(tokens, language)
        return Batch(f"masked/{language}", tokens, targets, self.prefix(tokens), segments=segments)

    @classmethod
    def job(cls, prompt: str, options: GenerateOptions) -> str | None:
        return "fill masks" if MASK in prompt and not split_pair(prompt) else None

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        prompts = []
        for request in requests:
            text = request.text if self.verbatim else request.text.strip()
            ids = self._framed(encode_masked(self.tokenizer, text, self.verbatim))
            segment = self.segment(self.language_of(ids, options))
            windows = [window for window in self._windows(ids) if self.tokenizer.mask_id in window]
            prompts.append([Prompt(w, segments=[segment] * len(w)) for w in windows])
        return self.filled([request.text for request in requests], prompts, options)

    def _framed(self, ids: list[int]) -> list[int]:
        return self.opening() + ids + self.opening()

    def _windows(self, ids: list[int]) -> list[list[int]]:
        """A text longer than the context, in equal parts that fit."""
        parts = -(-len(ids) // self.options.bptt_len)
        return [ids[len(ids) * n // parts : len(ids) * (n + 1) // parts] for n in range(parts)]

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        """Pseudo-likelihood: each token is masked in turn."""
        if split_pair(text):
            return None
        ids = self.tokenizer.encode(
            text if self.verbatim else text.strip(), continued=self.verbatim
        )
        language, batches = self.language_of(ids, options), []
        for window in map(torch.tensor, self._windows(self._framed(ids))):
            hidden = torch.eye(len(window), dtype=torch.bool)[window != self.tokenizer.eos_id]
            tokens = torch.where(hidden, self.tokenizer.mask_id, window)
            if len(tokens):
                batches.append(
                    self._batch(tokens, torch.where(hidden, window, NO_TARGET), language)
                )
        return batches
