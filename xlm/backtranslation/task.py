"""XLM's unsupervised translation: denoising and online back-translation of plain text.

Every batch teaches writing real sentences. Their source is a noised copy (denoising), a translation
word by word, or the model's own translation with its current weights (back-translation).
"""

import dataclasses
import itertools
import logging
import math
import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.backtranslation import guards
from xlm.backtranslation.data import PlainText, has_real_pairs, is_plain
from xlm.backtranslation.options import BackTranslationOptions
from xlm.backtranslation.synthetic import tagged
from xlm.backtranslation.word_list import WordList
from xlm.backtranslation.words import Words
from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import Evaluation
from xlm.config.train import BUDGETS
from xlm.data.dataset import Corpus, pairs_of
from xlm.data.formats import Source
from xlm.data.iterators import BucketIterator, Spans
from xlm.data.text_files import cache_of
from xlm.decoding.search import generate
from xlm.errors import OptionError, listed, warn
from xlm.lexicon.learning import Pair, WordLinks, texts_of
from xlm.metrics.base import CHRF, Metric
from xlm.tasks.base import declared_metrics
from xlm.tasks.batch import Batch, Example, Feed
from xlm.tasks.defaults import Data
from xlm.tasks.pairs import Direction, prefix_prompts
from xlm.tasks.translation import MOST_CALIBRATED, TranslationLM, diagonal_defaults, directions_of
from xlm.text.splitters import SYNTHETIC_TAG

log = logging.getLogger(__name__)

# The objectives, as the names of their losses begin.
_MASKED = "masked"
_WORD_BY_WORD = "word_by_word"
_DENOISING = "denoising"
_BACKTRANSLATION = "backtranslation"

# How the model writes its own sources. The penalty discourages copies, which teach nothing.
_GREEDY = GenerateOptions(temperature=0, off_target_penalty=1)
_IN_BULK = dataclasses.replace(_GREEDY, as_is=True, batch_size=128)
# A written source has at most this many tokens for each of its prompt's. Young models never stop.
_LONGEST_RATIO = 1.5

# Validation decodes this many lines in all directions together, so that it stays quick,
_GUARDED_LINES = 200
_FEWEST_GUARDED_LINES = 20  # but this many in each, so that a share of them says something.
_COPYING_STAGE = 0.25  # of the budget; until then, copying is only a stage of learning

# With nothing else to start from, a model that back-translates learns to copy.
_UNSUPERVISED_START = {"masked_share": 0.03, "word_list_share": 0.2, "denoise_share": 0.2}
# Of more languages, only some pairs get a word list and are validated, to keep the cost linear.
_FEW_LANGUAGES = 3


class BackTranslationLM(TranslationLM):
    Options = BackTranslationOptions
    options: BackTranslationOptions
    data = PlainText  # type: ignore[assignment]
    metrics = guards.METRICS  # type: ignore[assignment]
    decodes_batches = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_prepared = False
        # `_prepare` fills these in from the training data. A pair of languages has no order here.
        self._real_pairs: set[frozenset[str]] = set()
        self._word_lists: dict[frozenset[str], WordList] = {}
        self._routes: dict[Direction, tuple[str, ...]] = {}  # see `_routes`

    # Before there is a model

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        defaults = diagonal_defaults(options)
        # The checkpoint is chosen by chrF where there are references, else by the round trip.
        directions = directions_of(options, data.languages.pairs)
        with_references = set(directions) & set(pairs_of(data.valid.sources))
        defaults["calibrate"] = 2 * len(with_references) <= MOST_CALIBRATED  # each goes both ways
        metric = CHRF if with_references else guards.ROUND_TRIP_GAIN
        defaults["best_metric"] = f"valid/{metric.name}"
        if has_real_pairs(options) and _has_unpaired_direction(data.train.sources):
            defaults["finetune_share"] = 0.0  # an ending on the pairs alone would forget it

        dictionary = guards.dictionary_of(data.train)
        if not options.trust_data:
            guards.refuse_sentence_pairs(dictionary)
            guards.refuse_swapped(data, dictionary)
        has_start = has_real_pairs(options) or (init is not None and not dictionary.sources)
        if not has_start and _allows_word_list(options):
            defaults |= _UNSUPERVISED_START
        return defaults

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        super().check(options)
        assert isinstance(options, BackTranslationOptions)
        conflict = _conflicting_option(options)
        if conflict:
            raise OptionError(f"--task backtranslation {conflict}.")

    @classmethod
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[Direction]) -> list[str]:
        directions = directions_of(options, pairs)
        missing = []
        for origin, target in directions:
            if (target, origin) not in directions:
                missing.append(f"{target}-{origin}")
        if missing:
            raise OptionError(
                "back-translation writes its sources in the other direction, so add "
                f"{listed(missing)} to --directions. --reverse-share can favour one."
            )
        tokens = super().control_tokens(options, pairs)
        if has_real_pairs(options) and SYNTHETIC_TAG not in tokens:
            tokens.append(SYNTHETIC_TAG)
        return tokens

    # What it learns

    @property
    def learns_masks(self) -> bool:
        return False

    @property
    def translates(self) -> bool:
        """Beside the translation task, that one answers, and is scored and calibrated."""
        return not has_real_pairs(self.options)

    def describe(self) -> str:
        options = self.options
        stages = []
        if options.masked_share:
            stages.append(f"{options.masked_share:.0%} of the run is masked")
        if options.word_list_share:
            stages.append(f"{options.word_list_share:.0%} of the run is word by word")
        directions = listed(map("-".join, self.directions))
        stages.append(
            f"back-translation ({directions}), with denoising that falls from "
            f"{options.denoise_share:.0%} of batches to none"
        )
        return "; ".join(stages)

    def _source_languages(self, language: str) -> list[str]:
        """Return the languages that are translated into `language`."""
        return [origin for origin, target in self.directions if target == language]

    # What it reads

    @cached_property
    def _words(self) -> Words:
        return Words(self.tokenizer)

    @property
    def _longest_line(self) -> int:
        """The most tokens of a line, and of its source. One is kept for the tag."""
        return max(1, min(self.options.src_maxlen, self.options.tgt_maxlen) - 1)

    def feeds(self, corpus: Corpus) -> list[Feed]:
        """Return a feed for each language."""
        if self.training:
            return self._training_feeds(corpus)
        feeds = []
        if self.translates:
            feeds += super().feeds(corpus)
        # Validation also takes each side of its pairs as plain text.
        for language, lines in self._lines_by_language(corpus).items():
            if lines.lengths.any():
                feeds.append(Feed((language,), self._buckets(lines), synthetic=True))
        return feeds

    def _training_feeds(self, corpus: Corpus) -> list[Feed]:
        plain = corpus.only(is_plain)
        lines_by_language = self._lines_by_language(plain)
        idle = [language for language in plain.languages if language not in lines_by_language]
        if idle:
            warn(f"--directions leaves the text in {listed(idle)} out of back-translation")

        self._prepare(corpus)
        if not has_real_pairs(self.options):
            guards.warn_of_unused_pairs(guards.dictionary_of(corpus), self._word_lists.keys())
            guards.warn_of_aligned_files(corpus)

        feeds = []
        for language, lines in lines_by_language.items():
            if lines.lengths.any():
                summary = self._summary(language, lines)
                feeds.append(Feed((language,), self._buckets(lines), summary, synthetic=True))
        return feeds

    def word_links(self, corpus: Corpus) -> WordLinks:
        """Return the entries of the word lists that it makes from its training `corpus`."""
        self._prepare(corpus)
        links: WordLinks = {}
        for word_list in self._word_lists.values():
            links |= word_list.word_links()
        return links

    def _prepare(self, corpus: Corpus) -> None:
        if self._is_prepared:
            return
        self._is_prepared = True
        if has_real_pairs(self.options):
            self._real_pairs = set(map(frozenset, corpus.language_pairs))
        self._prepare_word_lists(self._lines_by_language(corpus.only(is_plain)), corpus)

    def _lines_by_language(self, corpus: Corpus) -> dict[str, Spans]:
        lines = {}
        for language in corpus.languages:
            if self._source_languages(language):
                lines[language] = corpus.sentences(language)
        return lines

    def _buckets(self, lines: Spans) -> BucketIterator:
        pieces = lines.cut(self._longest_line)
        # A row will also have a source, which is about as long as its target.
        extra_tokens = pieces.lengths + self.layout.controls_in_row
        return BucketIterator(pieces, extra_tokens=extra_tokens, **self.batching())

    def _summary(self, language: str, lines: Spans) -> str:
        longest = self._longest_line
        notes = [f"{np.count_nonzero(lines.lengths):,} lines to back-translate"]
        long_lines = np.count_nonzero(lines.lengths > longest)
        if long_lines:
            notes.append(f"{long_lines:,} of them are cut into pieces of {longest} tokens")
        for pair, word_list in self._word_lists.items():
            if language in pair:
                notes.append(word_list.examples(language))
        return "; ".join(notes)

    def _prepare_word_lists(self, lines_by_language: Mapping[str, Spans], corpus: Corpus) -> None:
        """Plan each direction's way word by word, and make the lists along it."""
        pairs = []
        for first, second in self.languages.pairs:
            has_text = first in lines_by_language or second in lines_by_language
            if has_text and (first, second) in self.directions:
                pairs.append((first, second))
        if not self.options.word_list_share:
            self._warn_of_no_start(pairs)
            return

        listed_pairs = [pair for pair in pairs if set(pair) <= lines_by_language.keys()]
        lacking = ["-".join(pair) for pair in pairs if pair not in listed_pairs]
        if lacking:
            log.warning(
                "A word list for %s needs plain text in both, so that stage denoises.",
                listed(lacking),
            )
        self._routes = _routes(listed_pairs, with_dictionary=corpus.language_pairs)
        pivots = {route[1] for route in self._routes.values() if len(route) > 2}
        for pivot in pivots:
            log.info("Word by word, the other languages reach each other through %s.", pivot)
        for pair in listed_pairs:
            for step in itertools.pairwise(self._routes[pair]):
                if frozenset(step) not in self._word_lists:
                    self._make_word_list(step, lines_by_language, corpus)

    def _warn_of_no_start(self, pairs: Sequence[Direction]) -> None:
        unpaired = ["-".join(pair) for pair in pairs if frozenset(pair) not in self._real_pairs]
        if unpaired and not self.options.init:
            log.warning(
                "From random weights and with no %s pairs, back-translation tends to copy. "
                "--word-list-share 0.2 starts it from a word list.",
                listed(unpaired),
            )

    def _make_word_list(
        self, pair: Direction, lines_by_language: Mapping[str, Spans], corpus: Corpus
    ) -> None:
        texts = [lines_by_language[language] for language in pair]
        pieces = [lines.cut(self._longest_line) for lines in texts]
        word_list = WordList(self._words, pair, pieces, corpus, cache_of(self.options))
        self._word_lists[frozenset(pair)] = word_list
        warning = word_list.warning()
        if warning:
            log.warning("%s", warning)

    # An update

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """Build the objective that the schedule draws. Validation denoises, and scores pairs."""
        if len(sides) == 2:
            return self._reference_batches(sides, languages)
        (target,) = sides
        (language,) = languages
        # Python's generator is quicker for single draws. Its seed makes it follow `rng`.
        python_rng = random.Random(int(torch.randint(2**62, (), generator=rng)))
        source_language = python_rng.choice(self._source_languages(language))
        direction = (source_language, language)
        objective = self._objective(direction, python_rng) if self.training else _DENOISING

        if objective == _MASKED:
            return [self._masked_batch(target, language, rng)]
        if objective == _DENOISING:
            batch = self.pair_batch(self._words.noised(target, rng), target, (language, language))
            return [dataclasses.replace(batch, name=f"{_DENOISING}/{language}")]

        if objective == _WORD_BY_WORD:
            source = self._word_by_word(target, (language, source_language), python_rng)
            source = self._words.noised(source[:, : self._longest_line], rng)
        else:
            source = self._back_translate(target, (language, source_language))
        # Without real sources, every source would have the tag, and only the user's would lack it.
        if frozenset(direction) in self._real_pairs:
            source = tagged(self, source)
        batch = self.pair_batch(source, target, direction)
        return [dataclasses.replace(batch, name=f"{objective}/{source_language}-{language}")]

    def _objective(self, direction: Direction, rng: random.Random) -> str:
        """Return the objective for an update, by how much of the budget is spent."""
        options = self.options
        if self.budget_spent < options.masked_share:
            return _MASKED
        back_translation_start = options.masked_share + options.word_list_share
        if self.budget_spent < back_translation_start:
            if direction in self._routes:
                return _WORD_BY_WORD
            return _DENOISING
        # Denoising fades out as the model's own translations get good enough to learn from.
        stage_left = (1 - self.budget_spent) / (1 - back_translation_start)
        if rng.random() < options.denoise_share * stage_left**2:
            return _DENOISING
        return _BACKTRANSLATION

    def _word_by_word(self, lines: Tensor, direction: Direction, rng: random.Random) -> Tensor:
        for origin, target in itertools.pairwise(self._routes[direction]):
            lines = self._word_lists[frozenset([origin, target])].translate(lines, origin, rng)
        return lines

    def _masked_batch(self, lines: Tensor, language: str, rng: torch.Generator | None) -> Batch:
        before, after = self.layout.around_sentence()
        batch = self.layout.pack([[before, lines, after]], [language])
        tokens, targets = self.mask(batch.tokens, rng)
        name = f"{_MASKED}/{language}"
        return dataclasses.replace(batch, name=name, tokens=tokens, targets=targets)

    def _reference_batches(self, sides: Sequence[Tensor], languages: Sequence[str]) -> list[Batch]:
        """Return a batch of validation pairs for each direction between their languages."""
        texts = dict(zip(languages, sides, strict=True))
        batches = []
        for origin, target in self.directions:
            if origin in texts and target in texts:
                batches.append(self.pair_batch(texts[origin], texts[target], (origin, target)))
        return batches

    @torch.no_grad()
    def _back_translate(self, lines: Tensor, direction: Direction) -> Tensor:
        """Translate padded rows greedily, without dropout, and with the lexicon if there is one."""
        no_targets = lines[:, :0]
        prompts = []
        for prompt in prefix_prompts(self.layout.translation_rows(lines, no_targets, direction)):
            max_new = min(round(_LONGEST_RATIO * len(prompt.ids)), self._longest_line)
            prompts.append(dataclasses.replace(prompt, max_new=max_new))
        translator = self.translator()
        search = translator.search(direction, translator.settings(direction, _GREEDY))
        batch_size = self.options.micro_batch_size or len(prompts)
        self.transformer.eval()
        try:
            hypotheses = generate(self.transformer, prompts, search, batch_size)
        finally:
            self.transformer.train()
        rows = [torch.tensor(best.ids, dtype=torch.long) for (best,) in hypotheses]
        return pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.pad_id)

    def synthetic_pairs(self, corpus: Corpus, pair: Direction, most_tokens: int) -> list[Pair]:
        """Return evenly spread lines of both languages, each with the model's translation."""
        pairs: list[Pair] = []
        plain = corpus.only(is_plain)
        for origin, target in (pair, pair[::-1]):
            if origin not in plain.languages:
                continue
            lines = plain.sentences(origin).cut(self._longest_line)
            step = max(1, math.ceil(2 * int(lines.lengths.sum()) / most_tokens))
            texts = texts_of(lines, np.arange(0, len(lines), step), self.tokenizer)
            options = dataclasses.replace(_IN_BULK, lang=origin, to=target)
            sides = {origin: texts, target: self.translations(texts, options)}
            pairs += zip(sides[pair[0]], sides[pair[1]], strict=True)
        return pairs

    # Validation

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        asked = set(request.metrics) or _names(declared_metrics(type(self)))
        scores: dict[str, float | str] = {}
        if self.translates and asked & _names(TranslationLM.metrics):
            scores |= super().evaluate(corpus, request)
        # Validation, which sets a limit, watches for copying whatever else it is asked for.
        if request.limit or asked & _names(self.metrics):
            with_round_trip = bool(asked & _names([guards.ROUND_TRIP, guards.ROUND_TRIP_GAIN]))
            for direction in self._guarded_directions(corpus, request):
                guard_scores = self._guard_scores(corpus, direction, request, with_round_trip)
                for metric, score in guard_scores.items():
                    scores[f"{_BACKTRANSLATION}/{'-'.join(direction)}/{metric}"] = score
        return scores

    @cached_property
    def _validated_directions(self) -> list[Direction]:
        """All directions of a few languages. Of more, each one's with its first partner."""
        first_partners: dict[str, str] = {}
        for origin, target in self.directions:
            first_partners.setdefault(origin, target)
        if len(first_partners) <= _FEW_LANGUAGES:
            return self.directions
        directions = []
        for origin, target in self.directions:
            is_first = first_partners[origin] == target or first_partners[target] == origin
            if is_first or f"/{origin}-{target}/" in self.options.best_metric:
                directions.append((origin, target))
        return directions

    def _guarded_directions(self, corpus: Corpus, request: Evaluation) -> list[Direction]:
        only_target = self.languages.find(request.to, "--to") if request.to else None
        with_references = set(map(frozenset, corpus.language_pairs))
        directions = []
        for origin, target in self._validated_directions if request.limit else self.directions:
            if only_target not in (None, target):
                continue
            # Where references tell more, `xlm evaluate` gives these scores only if asked.
            if request.metrics or frozenset([origin, target]) not in with_references:
                directions.append((origin, target))
        return directions

    def _guard_scores(
        self, corpus: Corpus, direction: Direction, request: Evaluation, with_round_trip: bool
    ) -> dict[str, float]:
        """Return a direction's scores that need no references."""
        origin, target = direction
        sources = self._lines_to_score(corpus, origin, request.limit)
        if not sources:
            return {}
        translations = self.translations(sources, request.decoding(lang=origin, to=target))
        scores = guards.output_scores(self, direction, sources, translations)
        if with_round_trip:
            round_trips = self.translations(translations, request.decoding(lang=target, to=origin))
            scores |= guards.round_trip_scores(sources, translations, round_trips)
        return scores

    def _lines_to_score(self, corpus: Corpus, language: str, limit: int | None) -> list[str]:
        """Return a language's lines, or with a `limit` a few evenly spread ones."""
        lines = []
        for source, block in corpus.blocks(lambda source: language in source.languages):
            for line in block.sides[source.languages.index(language)]:
                if line:
                    lines.append(line)
        if limit:
            lines_per_direction = _GUARDED_LINES // len(self._validated_directions)
            count = min(limit, max(_FEWEST_GUARDED_LINES, lines_per_direction))
            step = max(1, len(lines) // count)
            lines = lines[::step][:count]
        return lines

    def warnings(self, scores: Mapping[str, float]) -> list[str]:
        if self.budget_spent < _COPYING_STAGE:
            return []
        return guards.collapse_warnings(scores)

    def calibrate(self, corpus: Corpus) -> dict[str, Any]:
        return super().calibrate(corpus) if self.translates else {}

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        if not self.translates:
            return None
        if len(sides) == 2:
            return super().example(sides, languages)
        # Directions come in both ways, so a language's source is also a target for it.
        target = self._source_languages(languages[0])[0]
        return Example(self.tokenizer.decode(sides[0]), expected="", to=target)


def _allows_word_list(options: TrainOptions) -> bool:
    """Whether the user's options leave room for the stages of `_UNSUPERVISED_START`."""
    assert isinstance(options, BackTranslationOptions)
    masked_share = options.masked_share or _UNSUPERVISED_START["masked_share"]
    word_list_share = options.word_list_share or _UNSUPERVISED_START["word_list_share"]
    return masked_share + word_list_share < 1 and not options.subword_dropout


def _routes(
    pairs: Sequence[Direction], with_dictionary: Sequence[Direction]
) -> dict[Direction, tuple[str, ...]]:
    """Return the languages that each direction passes word by word. Each step needs a word list.

    Among many languages, the way leads through the first, unless a pair has a dictionary.
    """
    languages = list(dict.fromkeys(itertools.chain.from_iterable(pairs)))
    has_many_pairs = len(languages) > _FEW_LANGUAGES and len(pairs) > len(languages)
    direct_pairs = set(map(frozenset, with_dictionary))
    routes = {}
    for first, second in pairs:
        pivot = languages[0]
        route: tuple[str, ...] = (first, second)
        if has_many_pairs and pivot not in route and frozenset(route) not in direct_pairs:
            route = (first, pivot, second)
        routes[first, second] = route
        routes[second, first] = route[::-1]
    return routes


def _conflicting_option(options: BackTranslationOptions) -> str | None:
    """Say what the task does that an option rules out, and what to change."""
    if options.shard:
        return "decodes with whole weights. Leave out --shard"
    if options.lines == "document":
        return "reads a sentence a line. Leave out --lines document"
    if not options.translate_share:
        return "translates. Leave out --translate-share 0"
    if options.subword_dropout and options.word_list_share:
        return "looks words up by their usual tokens. Leave out --subword-dropout"
    if options.teacher:
        return "writes its own sources. Leave out --teacher"
    if len(options.adapters) > 1:
        return "shares its weights with translation. Give one --adapter"
    if not any(getattr(options, budget) for budget in BUDGETS):
        return "follows a schedule over the run. Give --max-minutes, --max-epoch or --max-update"
    return None


def _has_unpaired_direction(sources: Sequence[Source]) -> bool:
    """Whether back-translation alone teaches some direction."""
    plain_languages: set[str] = set()
    paired_languages = []  # those of each source of pairs
    for source in sources:
        if is_plain(source):
            plain_languages.update(source.languages)
        else:
            paired_languages.append(set(source.languages))
    # A language is also combined with itself, which asks whether it has any pairs at all.
    for first, second in itertools.combinations_with_replacement(plain_languages, 2):
        if not any({first, second} <= languages for languages in paired_languages):
            return True
    return False


def _names(metrics: Sequence[Metric]) -> set[str]:
    return {metric.name for metric in metrics}
