"""Translating a user's text: choosing the direction and the decoding settings, and searching."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from xlm.config import GenerateOptions
from xlm.config.inference import DEFAULT_BEAM
from xlm.data.languages import Languages
from xlm.decoding.filling import encode_masked
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Hypothesis, Search, generate, plan_search
from xlm.errors import DataError, OptionError, listed, warn
from xlm.lexicon.drafts import drafts
from xlm.lexicon.lexicon import Lexicon
from xlm.nn.transformer import Transformer
from xlm.segments.confidence import confidence_of, features_of, is_doubtful
from xlm.segments.glossary import read_glossary
from xlm.segments.passage import Passage, Segmenter, knowledge_of
from xlm.segments.segment import Knowledge, Segment
from xlm.tasks.batch import Output, Request
from xlm.tasks.pairs import Direction, PairLayout, one_row, prefix_prompts

_FEWEST_TOKENS_TO_GUESS = 4  # The language of a shorter text is too uncertain to warn about.
# Among several texts, one must be e to this power likelier in another language than in theirs.
_USUAL_LANGUAGE_ODDS = 15.0
# The default limit on a translation's length, which only one that loops should reach.
MAX_LENGTH_RATIO = 3
MAX_LENGTH_MARGIN = 10  # tokens
_WORDS_AT_EQUAL_WEIGHT = 30_000  # of the sources, at which lexicon and network weigh the same
_PENALTY_PER_WEIGHT = 3

# Beside its decoding settings, a direction's calibration has these two.
REWRITTEN = "rewritten"
CONFIDENCE = "confidence"


class Translated(NamedTuple):
    """A text's segments, with as many hypotheses for each as were asked for."""

    passage: Passage
    hypotheses: list[list[Hypothesis]]  # none for a segment without words

    def sentences(self, sample: int, options: GenerateOptions) -> list[str]:
        """Return the segments' translations. --max-new-tokens counts them together."""
        texts = []
        room = options.max_new_tokens or math.inf
        for segment, hypotheses in zip(self.passage.segments, self.hypotheses, strict=True):
            if room <= 0:
                break
            ids = hypotheses[sample].ids if hypotheses else []
            texts.append(segment.translation(ids[: int(min(room, len(ids)))]))
            room -= len(ids)
        return texts


@dataclasses.dataclass(frozen=True)
class Translator:
    """The parts of a `TranslationLM` that decoding needs."""

    transformer: Transformer
    layout: PairLayout
    directions: Sequence[Direction]  # those that it was trained in
    calibration: Mapping[str, Any]  # by direction
    lexicons: Mapping[str, Lexicon]  # by direction too
    ensemble: Sequence[Transformer]
    known: dict[Direction, Knowledge]  # a cache, which the task keeps

    def translate(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        sources = [self.layout.tokenizer.encode(request.text) for request in requests]
        usual = None
        if len(requests) > 1 and not options.to and not options.lang:
            usual = self.layout.languages.guess(list(itertools.chain.from_iterable(sources)))
        # Each direction has its own calibration, so it is searched by itself.
        rows_by_direction: dict[Direction, list[int]] = {}
        for row, source in enumerate(sources):
            rows_by_direction.setdefault(self.direction(source, options, usual), []).append(row)

        outputs: list[list[Output]] = [[] for _ in requests]
        for direction, rows in rows_by_direction.items():
            results = self.translated([requests[row] for row in rows], direction, options)
            for row, translated in zip(rows, results, strict=True):
                for sample in range(options.num_samples):
                    outputs[row].append(self._output(translated, sample, direction, options))
        return outputs

    def translated(
        self, requests: Sequence[Request], direction: Direction, options: GenerateOptions
    ) -> list[Translated]:
        settings = self.settings(direction, options)
        segmenter = Segmenter(
            knowledge=self._knowledge(direction),
            language=direction[0],
            longest=self.layout.longest_trained,
            rewritten=self._calibrated(direction).get(REWRITTEN, ()),
            glossary=read_glossary(options.glossary, direction) if options.glossary else None,
        )
        split = segmenter.split_as_is if options.as_is else segmenter.split
        passages = [split(request.text) for request in requests]

        hypotheses: dict[Segment, list[Hypothesis]] = {}
        seeds: dict[Segment, int] = {}  # of those that have yet to be searched
        for request, passage in zip(requests, passages, strict=True):
            for segment in passage.segments:
                looked_up = self._looked_up(segment, direction, settings)
                hypotheses[segment] = [looked_up] if looked_up else []
                if segment.has_words and not looked_up:
                    seeds[segment] = request.seed

        search = self.search(direction, settings)
        while seeds:
            prompts = [self._prompt(*item, direction, settings) for item in seeds.items()]
            results = generate(self.transformer, prompts, search, settings.batch_size)
            for segment, samples in zip(list(seeds), results, strict=True):
                hypotheses[segment] = samples
                if segment.accepts([hypothesis.ids for hypothesis in samples]):
                    del seeds[segment]
        return [
            Translated(passage, [hypotheses[segment] for segment in passage.segments])
            for passage in passages
        ]

    def _looked_up(
        self, segment: Segment, direction: Direction, settings: GenerateOptions
    ) -> Hypothesis | None:
        """Answer a lone word from the lexicon. A network would make a sentence of it."""
        is_plain_search = settings.num_samples == 1 and not settings.asks_for_sampling
        if not (settings.lexicon_weight and is_plain_search and not settings.as_is):
            return None
        lexicon = self.lexicons["-".join(direction)]
        if len(segment.words) != 1 or segment.terms or not segment.has_words:
            return None
        (word,) = segment.words
        if not lexicon.lists(word):
            return None
        ids = self.layout.tokenizer.encode(lexicon.word_for_word(word.text))
        return Hypothesis(ids, math.log(max(lexicon.translations_alone(word).values())))

    def _knowledge(self, direction: Direction) -> Knowledge:
        lexicon = self.lexicons.get("-".join(direction))
        if direction not in self.known or self.known[direction].lexicon is not lexicon:
            languages = self.layout.languages
            size = len(self.layout.tokenizer)
            counts = [languages.counts_of(language, size) for language in direction]
            is_pretrained = bool(self.layout.options.init)
            self.known[direction] = knowledge_of(
                self.layout.tokenizer, counts, lexicon, is_pretrained
            )
        return self.known[direction]

    def _calibrated(self, direction: Direction) -> Mapping[str, Any]:
        calibrated: Mapping[str, Any] = self.calibration.get("-".join(direction), {})
        return calibrated

    def direction(
        self, source: Sequence[int], options: GenerateOptions, usual: str | None = None
    ) -> Direction:
        """Choose a direction by --lang and --to, and guess what they leave open.

        `usual` is the language of the texts that this one came with.
        """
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
        scores = languages.log_likelihoods(source, among=list(first_targets))
        if usual in scores:
            scores[usual] += _USUAL_LANGUAGE_ODDS
        origin = max(scores, key=scores.__getitem__)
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
        calibrated = dict(self._calibrated(direction))
        calibrated.pop(REWRITTEN, None)
        calibrated.pop(CONFIDENCE, None)
        if name not in self.lexicons:
            if options.lexicon_weight or options.coverage_penalty:
                raise OptionError(f"--lexicon-weight and --coverage-penalty: {no_lexicon(name)}")
            return _with_defaults(options, calibrated)
        defaults = _usual_settings(self.lexicons[name])
        return _with_defaults(options, defaults | calibrated)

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
        self, segment: Segment, seed: int, direction: Direction, options: GenerateOptions
    ) -> Prompt:
        rows = self.layout.translation_rows(one_row(segment.ids), one_row([]), direction)
        (prompt,) = prefix_prompts(rows)
        default_ratio = self.layout.options.longest_ratio or MAX_LENGTH_RATIO
        shortest, longest = _length_limits(len(segment.ids), options, default_ratio)
        return dataclasses.replace(
            prompt,
            seed=seed,
            min_new=shortest,
            max_new=longest,
            spared=segment.copied_ids() if options.off_target_penalty else (),
            terms=segment.terms,
        )

    def _output(
        self, translated: Translated, sample: int, direction: Direction, options: GenerateOptions
    ) -> Output:
        text, ranges = translated.passage.joined(translated.sentences(sample, options))
        fitted = self._calibrated(direction).get(CONFIDENCE)
        sentences = []
        log_probability = 0.0
        weighted = 0.0
        length = 0
        for index, (start, end) in enumerate(ranges):
            segment = translated.passage.segments[index]
            confidence = 1.0  # of what is only carried over
            if translated.hypotheses[index]:
                hypothesis = translated.hypotheses[index][sample]
                confidence = confidence_of(features_of(segment, hypothesis), fitted)
                log_probability += hypothesis.log_probability
                weighted += confidence * len(segment.ids)
                length += len(segment.ids)
            sentences.append(
                {
                    "start": start,
                    "end": end,
                    "confidence": round(confidence, 4),
                    "doubtful": is_doubtful(confidence, fitted),
                }
            )
        details = {
            "to": direction[1],
            "log_probability": log_probability,
            "confidence": round(weighted / length, 4) if length else 1.0,
            "sentences": sentences,
        }
        return Output(text, details)


def no_lexicon(direction: str) -> str:
    return (
        f"this model has no lexicon for {direction}. To count one from its pairs: xlm train "
        "--task translation --init CKPT --train DATA --lexicon"
    )


def _usual_settings(lexicon: Lexicon) -> dict[str, float]:
    """Return those for a lexicon without calibration: the more words, the better the network."""
    weight = 1 / (1 + math.sqrt(lexicon.counts.corpus_words / _WORDS_AT_EQUAL_WEIGHT))
    return {"lexicon_weight": weight, "coverage_penalty": _PENALTY_PER_WEIGHT * weight}


def encode_sentence(layout: PairLayout, text: str, with_masks: bool = False) -> list[int]:
    """Encode one side of a pair that is read at once, and refuse one that is too long for that."""
    text = text.strip().replace("\n", " ")
    tokenizer = layout.tokenizer
    ids = encode_masked(tokenizer, text) if with_masks else tokenizer.encode(text)
    longest = layout.longest_readable(layout.longest_trained)
    if len(ids) > longest:
        raise DataError(
            f"{text[:40]!r}… has {len(ids):,} tokens, and this model reads a pair's sides up to "
            f"{longest:,}. Give it one sentence a line."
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
