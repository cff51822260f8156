"""The causal language model: predict the next token, and continue a prompt."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import DEFAULT_NEW_TOKENS
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Search, generate, plan_search
from xlm.errors import OptionError, warn
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Output, Request, example_line
from xlm.tasks.defaults import AutoRules
from xlm.tasks.layout import CausalLayout
from xlm.text.splitters import Characters
from xlm.text.tokenizer import MASK

CONTINUE = "continue text"

_EXAMPLE_PROMPT_CHARACTERS = 30  # a few words, so that most of the line is left to write


class CausalLM(Task):
    layout_class = CausalLayout
    exports_as = "causal"

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> AutoRules:
        # With a target at every token it memorizes soonest, so its tokens are small and vary.
        return AutoRules(
            types=1400, subword_dropout=0.18, count_init=True, slow_counted_embeddings=True
        )

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        if options.bidirectional:
            raise OptionError(
                "--bidirectional would show a causal model the token that it must predict. "
                "Leave it out, or use --task masked."
            )

    # Training

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        (windows,) = sides  # [rows, time]
        (language,) = languages
        opening = torch.tensor(self.layout.frame.opening, dtype=torch.long)
        windows = torch.cat([opening.expand(len(windows), -1), windows], 1)
        batch = self._batch(windows, language)
        # A window starts anywhere in a text, so the opening cannot predict its first token.
        batch.targets[:, : len(opening)] = NO_TARGET
        return [batch]

    def _batch(self, windows: Tensor, language: str) -> Batch:
        tokens = windows[:, :-1]
        next_tokens = windows[:, 1:]
        return Batch(
            name=f"causal/{language}",
            tokens=tokens,
            targets=next_tokens.masked_fill(next_tokens == self.tokenizer.pad_id, NO_TARGET),
            segments=self.segments(tokens, language),
        )

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        line = example_line(self.tokenizer.decode(sides[0]))
        start = line[: min(_EXAMPLE_PROMPT_CHARACTERS, len(line) // 2)]
        whole_words, _, _ = start.rpartition(" ")
        return Example(whole_words or start, expected=line)

    # Inference

    def continue_texts(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        """Return each request's text with `options.num_samples` continuations."""
        prompts = [self._prompt(request, options) for request in requests]
        search = self._search(options)
        hypotheses_by_prompt = generate(self.transformer, prompts, search, options.batch_size)
        outputs = []
        for request, prompt, hypotheses in zip(
            requests, prompts, hypotheses_by_prompt, strict=True
        ):
            samples = []
            for hypothesis in hypotheses:
                text = request.text + self._continuation(request.text, prompt.ids, hypothesis.ids)
                samples.append(Output(text, {"log_probability": hypothesis.log_probability}))
            outputs.append(samples)
        return outputs

    def _prompt(self, request: Request, options: GenerateOptions) -> Prompt:
        default_tokens = max(DEFAULT_NEW_TOKENS, options.min_new_tokens)
        if self.options.lines == "records":  # A record ends by itself, and is written whole.
            default_tokens = max(default_tokens, self.options.bptt_len)
        new_tokens = options.max_new_tokens or default_tokens
        ids = self._encode(request.text) or [self.tokenizer.bos_id]
        ids = self._truncated(ids, new_tokens)
        segment = self.layout.segment(self.layout.language_of(ids, options))
        return Prompt(ids, max_new=new_tokens, segments=[segment] * len(ids), seed=request.seed)

    def _search(self, options: GenerateOptions) -> Search:
        search = plan_search(options, self.tokenizer, self.ensemble)
        search = dataclasses.replace(search, window=self.context)
        if self.options.lines != "records":
            return dataclasses.replace(search, runs_on=True)
        if options.min_new_tokens == 1:  # The prompt may be a whole record, with nothing to add.
            return dataclasses.replace(search, min_new=0)
        return search

    def _encode(self, text: str) -> list[int]:
        """Encode a text as it would stand in the training stream, with its last line left open."""
        ids = self.layout.opening()
        if self.layout.verbatim:
            text = self._without_last_space(text)
            return ids + self.tokenizer.encode(text, continued=self.layout.continues_line)
        for number, line in enumerate(text.split("\n")):
            if number > 0:
                ids.append(self.tokenizer.eos_id)
            ids += self.tokenizer.encode(line.strip())
        return ids

    def _without_last_space(self, text: str) -> str:
        """Drop a trailing space: it belongs to the next word's first token, which is generated."""
        if self.layout.verbatim and isinstance(self.tokenizer.splitter, Characters):
            return text  # Here a space is a token of its own.
        return text.removesuffix(" ")

    def _truncated(self, ids: list[int], new_tokens: int) -> list[int]:
        """Truncate a prompt to the context. Learned positions must also fit the new tokens."""
        room = self.context
        positions = self.transformer.config.positions
        if positions:
            # The last new token needs no position. The prompt may always have half of them.
            room = min(room, max(positions // 2, positions + 1 - new_tokens))
        if len(ids) > room:
            warn(f"a prompt is longer than the model's context: its last {room} tokens count")
            opening_length = len(self.layout.frame.opening)
            ids = ids[:opening_length] + ids[opening_length - room :]
        if positions and len(ids) + new_tokens - 1 > positions:
            warn(f"this model has {positions} positions, so no text will be longer than that")
        return ids

    def _continuation(self, text: str, prompt_ids: Sequence[int], new_ids: list[int]) -> str:
        # How a token is spelt depends on what precedes it, so decode it after the prompt.
        prompt_length = len(self.tokenizer.decode(prompt_ids))
        continuation = self.tokenizer.decode([*prompt_ids, *new_ids])[prompt_length:]
        if self._without_last_space(text) != text:  # The user has typed that space already.
            return continuation.removeprefix(" ")
        return continuation

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        if options.to:
            return None
        ids = self._encode(text)
        if not self.layout.verbatim:
            ids.append(self.tokenizer.eos_id)
        if not self.layout.opening():  # The first token needs something to be predicted from.
            ids.insert(0, self.tokenizer.bos_id)
        language = self.layout.language_of(ids, options)
        batches = []
        for start in range(0, len(ids) - 1, self.context):
            window = ids[start : start + self.context + 1]
            batches.append(self._batch(torch.tensor([window]), language))
        return batches

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        return None if MASK in prompt or options.to else CONTINUE

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        return self.continue_texts(requests, options)
