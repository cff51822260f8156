"""Translating a user's text: choosing the direction and the decoding settings, and searching."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from xlm.config import GenerateOptions
from xlm.config.inference import DEFAULT_BEAM
from xlm.data.languages import Languages
from xlm.decoding.filling import encode_masked
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Hypothesis, generate, plan_search
from xlm.errors import DataError, OptionError, listed, warn
from xlm.nn.transformer import Transformer
from xlm.tasks.batch import Output, Request
from xlm.tasks.pairs import Direction, PairLayout, one_row, prefix_prompts

# A longer text is surely no sentence. It is refused, unless the model was trained on such texts.
LONGEST_SOURCE = 1024  # tokens
_FEWEST_TOKENS_TO_GUESS = 4  # The language of a shorter text is too uncertain to warn about.
# The default limit on a translation's length, which only one that loops should reach.
_MAX_LENGTH_RATIO = 3
_MAX_LENGTH_MARGIN = 10  # tokens


@dataclasses.dataclass(frozen=True)
class Translator:
    """The parts of a `TranslationLM` that decoding needs."""

    transformer: Transformer
    layout: PairLayout
    directions: Sequence[Direction]  # those that it was trained in
    calibration: Mapping[str, Any]  # decoding settings, by direction
    ensemble: Sequence[Transformer]

    def translate(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        sources = [encode_sentence(self.layout, request.text) for request in requests]
        # Each direction has its own calibration, so it is searched by itself.
        rows_by_direction: dict[Direction, list[int]] = {}
        for row, source in enumerate(sources):
            rows_by_direction.setdefault(self.direction(source, options), []).append(row)

        outputs: list[list[Output]] = [[] for _ in requests]
        for direction, rows in rows_by_direction.items():
            settings = _with_calibration(options, self.calibration.get("-".join(direction), {}))
            prompts = []
            for row in rows:
                prompts.append(self._prompt(sources[row], requests[row].seed, direction, settings))
            hypotheses_by_row = self._search(prompts, direction, settings)
            for row, hypotheses in zip(rows, hypotheses_by_row, strict=True):
                for hypothesis in hypotheses:
                    outputs[row].append(self._output(sources[row], hypothesis, direction))
        return outputs

    def direction(self, source: Sequence[int], options: GenerateOptions) -> Direction:
        """Choose a direction by --lang and --to, and guess what they leave open."""
        languages = self.layout.languages
        target = languages.find(options.to, "--to") if options.to else None
        origin = languages.find(options.lang, "--lang") if options.lang else None
        candidates = self._directions_between(origin, target)
        can_guess = len(source) >= _FEWEST_TOKENS_TO_GUESS
        if not origin and can_guess and languages.guess(source) == target:
            warn(f"an input seems to be in {target} already; --to names the language to write")

        first_targets: dict[str, str] = {}
        for candidate_origin, candidate_target in candidates:
            first_targets.setdefault(candidate_origin, candidate_target)
        origin = languages.guess(source, among=list(first_targets))
        if not target and len({language for _, language in candidates}) > 1:
            warn(f"translating {origin} into {first_targets[origin]}; --to chooses the language")
        return origin, first_targets[origin]

    def _directions_between(self, origin: str | None, target: str | None) -> list[Direction]:
        """Return the trained directions that fit. None stands for any language."""
        directions = []
        for direction in self.directions:
            if origin in (None, direction[0]) and target in (None, direction[1]):
                directions.append(direction)
        if not directions:
            trained = listed("-".join(direction) for direction in self.directions)
            raise OptionError(
                f"this model translates only {trained}. To teach it more: xlm train --task "
                "translation --init CKPT --train DATA "
                f"--directions {origin or 'FROM'}-{target or 'TO'}"
            )
        return directions

    def _prompt(
        self, source: list[int], seed: int, direction: Direction, options: GenerateOptions
    ) -> Prompt:
        rows = self.layout.translation_rows(one_row(source), one_row([]), direction)
        (prompt,) = prefix_prompts(rows)
        shortest, longest = _length_limits(len(source), options)
        return dataclasses.replace(prompt, seed=seed, min_new=shortest, max_new=longest)

    def _search(
        self, prompts: Sequence[Prompt], direction: Direction, options: GenerateOptions
    ) -> list[list[Hypothesis]]:
        search = plan_search(options, self.layout.tokenizer, self.ensemble, DEFAULT_BEAM)
        bias = off_target_bias(self.layout.languages, direction, options.off_target_penalty)
        search = dataclasses.replace(search, bias=bias)
        return generate(self.transformer, prompts, search, options.batch_size)

    def _output(self, source: list[int], hypothesis: Hypothesis, direction: Direction) -> Output:
        if not source:  # Whatever the model makes of it, an empty text stays empty.
            return Output("", {"to": direction[1], "log_probability": 0.0})
        text = self.layout.tokenizer.decode(hypothesis.ids)
        return Output(text, {"to": direction[1], "log_probability": hypothesis.log_probability})


def encode_sentence(layout: PairLayout, text: str, with_masks: bool = False) -> list[int]:
    """Encode one side of a pair, and refuse one that is far too long."""
    text = text.strip().replace("\n", " ")
    tokenizer = layout.tokenizer
    ids = encode_masked(tokenizer, text) if with_masks else tokenizer.encode(text)

    longest_trained = max(layout.options.src_maxlen, layout.options.tgt_maxlen)
    longest_readable = LONGEST_SOURCE
    if layout.config.positions:  # The other side needs half of them.
        longest_readable = (layout.config.positions - layout.controls_in_row) // 2
    if len(ids) > max(longest_trained, longest_readable):
        raise DataError(
            f"{text[:40]!r}… has {len(ids):,} tokens, and this model reads sentences of up to "
            f"{longest_trained}. Give it one sentence a line."
        )
    if len(ids) > longest_trained:
        warn(
            f"a sentence has over {longest_trained} tokens, more than any in training; give one "
            "sentence a line"
        )
    return ids


def off_target_bias(
    languages: Languages, direction: Direction, penalty: float | None
) -> Tensor | None:
    """Return a bias [vocabulary] against the tokens that are commoner in the source's language.

    Without it, a small model copies its source where it is unsure.
    """
    if not penalty:
        return None
    origin, target = direction
    log_odds = languages.log_odds(target, origin)
    if log_odds is None:
        warn(f"--off-target-penalty needs training text in {listed(direction)}; it is left out")
        return None
    return penalty * log_odds.clamp(max=0)


def _with_calibration(options: GenerateOptions, calibrated: Mapping[str, Any]) -> GenerateOptions:
    """Fill in the calibrated settings that the user has left open."""
    length_limits = (options.min_length_ratio, options.max_length_ratio, options.max_new_tokens)
    user_limits_length = any(limit is not None for limit in length_limits)
    settings = {}
    for name, value in calibrated.items():
        if user_limits_length and name.endswith("length_ratio"):
            continue  # It might contradict the user's limit.
        if getattr(options, name) is None:
            settings[name] = value
    return dataclasses.replace(options, **settings)


def _length_limits(source_length: int, options: GenerateOptions) -> tuple[int, int]:
    """Return the fewest and the most tokens of a translation."""
    shortest = options.min_new_tokens
    if options.min_length_ratio:
        shortest = max(shortest, round(options.min_length_ratio * source_length))

    limits = []
    if options.max_length_ratio:
        limits.append(max(math.ceil(options.max_length_ratio * source_length), shortest, 1))
    if options.max_new_tokens:
        limits.append(options.max_new_tokens)
    if not limits:
        limits.append(max(_MAX_LENGTH_RATIO * source_length + _MAX_LENGTH_MARGIN, shortest))
    return shortest, min(limits)
