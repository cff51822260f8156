"""Translating a user's text: choosing the direction and the decoding settings, and searching."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from xlm.config import GenerateOptions
from xlm.config.inference import DEFAULT_BEAM
from xlm.data.files import find_cut
from xlm.data.languages import Languages
from xlm.decoding.filling import encode_masked
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Hypothesis, Search, generate, plan_search
from xlm.errors import DataError, OptionError, listed, warn
from xlm.lexicon.drafts import drafts
from xlm.lexicon.lexicon import Lexicon
from xlm.nn.transformer import Transformer
from xlm.tasks.batch import Output, Request
from xlm.tasks.pairs import Direction, PairLayout, one_row, prefix_prompts
from xlm.text.tokenizer import Tokenizer

_FEWEST_TOKENS_TO_GUESS = 4  # The language of a shorter text is too uncertain to warn about.
# The default limit on a translation's length, which only one that loops should reach.
MAX_LENGTH_RATIO = 3
MAX_LENGTH_MARGIN = 10  # tokens
_WORDS_AT_EQUAL_WEIGHT = 30_000  # of the sources, at which lexicon and network weigh the same
_PENALTY_PER_WEIGHT = 3
# Where a sentence ends, in the Latin, Arabic, Devanagari, Ethiopic and Chinese scripts.
_SENTENCE_END = re.compile(r"(?<=[.!?\u061f\u06d4\u0964\u1362])\s+|(?<=[\u3002\uff01\uff1f])")


@dataclasses.dataclass(frozen=True)
class Translator:
    """The parts of a `TranslationLM` that decoding needs."""

    transformer: Transformer
    layout: PairLayout
    directions: Sequence[Direction]  # those that it was trained in
    calibration: Mapping[str, Any]  # decoding settings, by direction
    lexicons: Mapping[str, Lexicon]  # by direction too
    ensemble: Sequence[Transformer]

    def translate(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        # Each direction has its own calibration, so it is searched by itself.
        rows_by_direction: dict[Direction, list[int]] = {}
        sources = []
        for row, request in enumerate(requests):
            parts = encode_in_parts(self.layout, request.text)
            sources.append(parts)
            direction = self.direction(list(itertools.chain.from_iterable(parts)), options)
            rows_by_direction.setdefault(direction, []).append(row)

        outputs: list[list[Output]] = [[] for _ in requests]
        for direction, rows in rows_by_direction.items():
            settings = self.settings(direction, options)
            prompts = []
            for row in rows:
                for part in sources[row]:
                    prompts.append(self._prompt(part, requests[row].seed, direction, settings))
            search = self.search(direction, settings)
            results = iter(generate(self.transformer, prompts, search, settings.batch_size))
            for row in rows:
                hypotheses_by_part = [next(results) for _ in sources[row]]
                for hypotheses in zip(*hypotheses_by_part, strict=True):
                    outputs[row].append(self._output(sources[row], hypotheses, direction, options))
        return outputs

    def direction(self, source: Sequence[int], options: GenerateOptions) -> Direction:
        """Choose a direction by --lang and --to, and guess what they leave open."""
        languages = self.layout.languages
        target = languages.find(options.to, "--to") if options.to else None
        origin = languages.find(options.lang, "--lang") if options.lang else None
        candidates = self.directions_between(origin, target)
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

    def directions_between(self, origin: str | None, target: str | None) -> list[Direction]:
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

    def settings(self, direction: Direction, options: GenerateOptions) -> GenerateOptions:
        """Fill in what the user has left open: as calibrated, or else as suits the lexicon."""
        name = "-".join(direction)
        if name not in self.lexicons:
            if options.lexicon_weight or options.coverage_penalty:
                raise OptionError(f"--lexicon-weight and --coverage-penalty: {no_lexicon(name)}")
            return _with_defaults(options, self.calibration.get(name, {}))
        defaults = _usual_settings(self.lexicons[name])
        return _with_defaults(options, defaults | self.calibration.get(name, {}))

    def search(self, direction: Direction, settings: GenerateOptions) -> Search:
        tokenizer = self.layout.tokenizer
        search = plan_search(settings, tokenizer, self.ensemble, DEFAULT_BEAM)
        bias = off_target_bias(self.layout.languages, direction, settings.off_target_penalty)
        search = dataclasses.replace(search, bias=bias)
        if not settings.lexicon_weight:
            return search
        return dataclasses.replace(
            search,
            drafts=functools.partial(drafts, self.lexicons["-".join(direction)], tokenizer),
            draft_weight=settings.lexicon_weight,
            coverage_penalty=settings.coverage_penalty or 0.0,
        )

    def _prompt(
        self, source: list[int], seed: int, direction: Direction, options: GenerateOptions
    ) -> Prompt:
        rows = self.layout.translation_rows(one_row(source), one_row([]), direction)
        (prompt,) = prefix_prompts(rows)
        default_ratio = self.layout.options.longest_ratio or MAX_LENGTH_RATIO
        shortest, longest = _length_limits(len(source), options, default_ratio)
        return dataclasses.replace(prompt, seed=seed, min_new=shortest, max_new=longest)

    def _output(
        self,
        parts: Sequence[list[int]],
        hypotheses: Sequence[Hypothesis],
        direction: Direction,
        options: GenerateOptions,
    ) -> Output:
        """Join the translations of a source's parts. --max-new-tokens counts them together."""
        if not any(parts):  # Whatever the model makes of it, an empty text stays empty.
            return Output("", {"to": direction[1], "log_probability": 0.0})
        texts = []
        log_probability = 0.0
        room = options.max_new_tokens or sum(len(hypothesis.ids) for hypothesis in hypotheses)
        for hypothesis in hypotheses:
            texts.append(self.layout.tokenizer.decode(hypothesis.ids[:room]))
            log_probability += hypothesis.log_probability
            room -= len(hypothesis.ids)
            if room <= 0:
                break
        return Output(" ".join(texts), {"to": direction[1], "log_probability": log_probability})


def no_lexicon(direction: str) -> str:
    return (
        f"this model has no lexicon for {direction}. To count one from its pairs: xlm train "
        "--task translation --init CKPT --train DATA --lexicon"
    )


def _usual_settings(lexicon: Lexicon) -> dict[str, float]:
    """Return those for a lexicon without calibration: the more words, the better the network."""
    weight = 1 / (1 + math.sqrt(lexicon.counts.corpus_words / _WORDS_AT_EQUAL_WEIGHT))
    return {"lexicon_weight": weight, "coverage_penalty": _PENALTY_PER_WEIGHT * weight}


def encode_in_parts(layout: PairLayout, text: str) -> list[list[int]]:
    """Encode a source whole, or by sentences if it is longer than any in training."""
    text = _on_one_line(text)
    ids = layout.tokenizer.encode(text)
    if len(ids) <= layout.longest_trained:
        return [ids]
    parts = []
    for sentence in _SENTENCE_END.split(text):
        parts += _halved_to_fit(layout.tokenizer, sentence, layout.longest_trained)
    return parts


def _halved_to_fit(tokenizer: Tokenizer, text: str, longest: int) -> list[list[int]]:
    """Encode a text in parts of up to `longest` tokens, split between words where it has any."""
    text = text.strip()
    ids = tokenizer.encode(text)
    if not ids:
        return []
    if len(ids) <= longest or len(text) == 1:
        return [ids]
    middle = max(1, find_cut(text, len(text) // 2))
    first_parts = _halved_to_fit(tokenizer, text[:middle], longest)
    return first_parts + _halved_to_fit(tokenizer, text[middle:], longest)


def encode_sentence(layout: PairLayout, text: str, with_masks: bool = False) -> list[int]:
    """Encode one side of a pair that is read at once, and refuse one that is too long for that."""
    text = _on_one_line(text)
    tokenizer = layout.tokenizer
    ids = encode_masked(tokenizer, text) if with_masks else tokenizer.encode(text)
    longest = layout.longest_readable(layout.longest_trained)
    if len(ids) > longest:
        raise DataError(
            f"{text[:40]!r}… has {len(ids):,} tokens, and this model reads a pair's sides up to "
            f"{longest:,}. Give it one sentence a line."
        )
    return ids


def _on_one_line(text: str) -> str:
    return text.strip().replace("\n", " ")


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


def _with_defaults(options: GenerateOptions, defaults: Mapping[str, Any]) -> GenerateOptions:
    length_limits = (options.min_length_ratio, options.max_length_ratio, options.max_new_tokens)
    user_limits_length = any(limit is not None for limit in length_limits)
    settings = {}
    for name, value in defaults.items():
        if user_limits_length and name.endswith("length_ratio"):
            continue  # It might contradict the user's limit.
        if getattr(options, name) is None:
            settings[name] = value
    return dataclasses.replace(options, **settings)


def _length_limits(
    source_length: int, options: GenerateOptions, default_ratio: float
) -> tuple[int, int]:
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
        limits.append(max(math.ceil(default_ratio * source_length) + MAX_LENGTH_MARGIN, shortest))
    return shortest, min(limits)
