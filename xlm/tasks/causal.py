"""The causal language model: predict the next token, and continue a prompt."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import DEFAULT_NEW_TOKENS
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import generate, plan_search
from xlm.errors import OptionError, warn
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Output, Request
from xlm.tasks.defaults import AutoRules
from xlm.text.splitters import Characters
from xlm.text.tokenizer import MASK


class CausalLM(Task):
    overlap = 1
    exports_as = "causal"
    usage = 'continue text (--prompt "Once upon a")'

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

    def prefix(self, tokens: Tensor) -> None:
        return None

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        (window,), (language,) = sides, languages
        opening = torch.tensor(self.frame.opening, dtype=torch.long).expand(len(window), -1)
        batch = self._batch(torch.cat([opening, window], 1), language)
        batch.targets[:, : opening.size(1)] = NO_TARGET  # a window starts anywhere in a text
        return [batch]

    def _batch(self, window: Tensor, language: str) -> Batch:
        tokens, following = window[:, :-1], window[:, 1:]
        targets = following.masked_fill(following == self.tokenizer.pad_id, NO_TARGET)
        segments = self.segments(tokens, language)
        return Batch(f"causal/{language}", tokens, targets, segments=segments)

    def around_sentence(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.opening(), ()

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        line = self.line_in(sides[0])
        start = line[: min(30, len(line) // 2)]
        return Example(start.rpartition(" ")[0] or start, line)

    @classmethod
    def job(cls, prompt: str, options: GenerateOptions) -> str | None:
        return None if MASK in prompt or options.to else "continue text"

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        is_record = self.options.lines == "records"
        longest = options.max_new_tokens or max(DEFAULT_NEW_TOKENS, options.min_new_tokens)
        prompts = []
        for request in requests:
            ids = self._truncated(self._encode(request.text) or [self.tokenizer.bos_id], longest)
            segments = [self.segment(self.language_of(ids, options))] * len(ids)
            prompts.append(Prompt(ids, longest, segments=segments, seed=request.seed))
        search = dataclasses.replace(
            plan_search(options, self.tokenizer, self.ensemble(options)),
            runs_on=not is_record,
            window=self.context,
        )
        if is_record and options.min_new_tokens == 1:
            search = dataclasses.replace(search, min_new=0)  # a whole record has no continuation
        found = generate(self.transformer, prompts, search, options.batch_size)
        outputs = []
        for request, prompt, some in zip(requests, prompts, found, strict=True):
            texts = ((self._joined(request.text, prompt.ids, h.ids), h) for h in some)
            outputs.append([Output(t, {"log_probability": h.log_probability}) for t, h in texts])
        return outputs

    def _encode(self, text: str) -> list[int]:
        encode, eos_id = self.tokenizer.encode, self.tokenizer.eos_id
        if self.verbatim:
            return self.opening() + encode(self._given(text), continued=self.continues_line)
        closed = [i for line in text.split("\n") for i in [*encode(line.strip()), eos_id]]
        return self.opening() + closed[:-1]

    def _truncated(self, ids: list[int], new_tokens: int) -> list[int]:
        """Truncate a prompt to the context. Learned positions must also fit the new tokens."""
        room, limit = self.context, self.transformer.config.positions
        if limit:
            room = min(room, max(limit // 2, limit + 1 - new_tokens))
        if len(ids) > room:
            warn(f"a prompt is longer than the model's context: its last {room} tokens count")
            kept = len(self.frame.opening)
            ids = ids[:kept] + ids[kept - room :]
        if 0 < limit < len(ids) + new_tokens - 1:
            warn(f"this model has {limit} positions, so no text will be longer than that")
        return ids

    def _joined(self, text: str, ids: Sequence[int], new: list[int]) -> str:
        # How a token is spelt depends on what precedes it, so decode it after the prompt.
        before = self.tokenizer.decode(ids)
        added = self.tokenizer.decode([*ids, *new])[len(before) :]
        return text + (added if self._given(text) == text else added.removeprefix(" "))

    def _given(self, text: str) -> str:
        """Drop a trailing space: it belongs to the next word's first token, which is generated."""
        keeps_space = self.verbatim and isinstance(self.tokenizer.splitter, Characters)
        return text if keeps_space else text.removesuffix(" ")

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        if options.to:
            return None
        ids = self._encode(text) + ([] if self.verbatim else [self.tokenizer.eos_id])
        if not self.opening():  # the first token is scored too
            ids.insert(0, self.tokenizer.bos_id)
        language, context = self.language_of(ids, options), self.context
        windows = (ids[start : start + context + 1] for start in range(0, len(ids) - 1, context))
        return [self._batch(torch.tensor([window]), language) for window in windows]
