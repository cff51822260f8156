"""XLM's unsupervised translation: denoising and online back-translation of plain text.

Every batch teaches writing real sentences. Their source is a noised copy (denoising), a translation
word by word, or the model's own translation with its current weights (back-translation).
"""

import dataclasses
import itertools
import logging
import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.backtranslation import guards
from xlm.backtranslation.data import DICTIONARY, PlainText, has_real_pairs, is_plain
from xlm.backtranslation.options import BackTranslationOptions
from xlm.backtranslation.synthetic import tagged
from xlm.backtranslation.word_list import WordList, is_entry
from xlm.backtranslation.words import Words
from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import Evaluation
from xlm.config.train import BUDGETS
from xlm.data.cache import Cache
from xlm.data.dataset import Corpus, pairs_of
from xlm.data.formats import Source
from xlm.data.iterators import BucketIterator, Spans
from xlm.decoding.search import generate, plan_search
from xlm.errors import OptionError, listed, warn
from xlm.metrics.base import CHRF
from xlm.tasks.base import declared_metrics
from xlm.tasks.batch import Batch, Example, Feed
from xlm.tasks.defaults import Data
from xlm.tasks.pairs import Direction, prefix_prompts
from xlm.tasks.translation import (
    TranslationLM,
    diagonal_defaults,
    directions_of,
)
from xlm.tasks.translator import off_target_bias
from xlm.text.splitters import SYNTHETIC_TAG

log = logging.getLogger(__name__)

_GREEDY = GenerateOptions(temperature=0, off_target_penalty=1)
_LONGEST_RATIO = 1.5  # of a written source's tokens to its target's
_GUARDED_LINES = 200  # of all directions together, in validation
_EARLY = 0.25  # of the budget; before that, copying is only a stage of learning


def _has_unpaired_direction(sources: Sequence[Source]) -> bool:
    """Whether back-translation alone teaches some direction."""
    plain_languages = {source.languages[0] for source in sources if is_plain(source)}
    paired = [set(source.languages) for source in sources if not is_plain(source)]
    for both in itertools.combinations_with_replacement(plain_languages, 2):
        if not any(set(both) <= languages for languages in paired):
            return True
    return False


class BackTranslationLM(TranslationLM):
    Options = BackTranslationOptions
    options: BackTranslationOptions
    data = PlainText  # type: ignore[assignment]
    metrics = (  # type: ignore[assignment]
        guards.COPIED, guards.WRONG_LANGUAGE, guards.ROUND_TRIP, guards.ROUND_TRIP_GAIN,
    )  # fmt: skip
    decodes_batches = True

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        defaults = diagonal_defaults(options)
        defaults["calibrate"] = True
        # The checkpoint is chosen by chrF where there are references, else by the round trip.
        directions = directions_of(options, data.languages.pairs)
        has_references = set(directions) & set(pairs_of(data.valid.sources))
        metric = CHRF if has_references else guards.ROUND_TRIP_GAIN
        defaults["best_metric"] = f"valid/{metric.name}"
        if has_real_pairs(options) and _has_unpaired_direction(data.train.sources):
            defaults["finetune_share"] = 0.0  # an ending on the pairs alone would forget it
        return defaults

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        super().check(options)
        for is_wrong, reason in (
            (options.shard, "decodes with whole weights. Leave out --shard"),
            (options.lines == "document", "reads a sentence a line. Leave out --lines document"),
            (not options.translate_share, "translates. Leave out --translate-share 0"),
            (
                options.subword_dropout and getattr(options, "word_list_share", 0),
                "looks words up by their usual tokens. Leave out --subword-dropout",
            ),
            (options.teacher, "writes its own sources. Leave out --teacher"),
            (len(options.adapters) > 1, "shares its weights with translation. Give one --adapter"),
            (
                not any(getattr(options, name) for name in BUDGETS),
                "follows a schedule over the run. Give --max-minutes, --max-epoch or --max-update",
            ),
        ):
            if is_wrong:
                raise OptionError(f"--task backtranslation {reason}.")

    @classmethod
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[Direction]) -> list[str]:
        directions = directions_of(options, pairs)
        if missing := [f"{b}-{a}" for a, b in directions if (b, a) not in directions]:
            raise OptionError(
                "back-translation writes its sources in the other direction, so add "
                f"{listed(missing)} to --directions. --reverse-share can favour one."
            )
        is_new = has_real_pairs(options) and not options.synthetic
        return super().control_tokens(options, pairs) + [SYNTHETIC_TAG] * is_new

    @property
    def learns_masks(self) -> bool:
        return False

    @property
    def translates(self) -> bool:
        """Beside the translation task, that one answers, and is scored and calibrated."""
        return not has_real_pairs(self.options)

    def describe(self) -> str:
        options = self.options
        stages = {"masked": options.masked_share, "word by word": options.word_list_share}
        first = "".join(f"{share:.0%} of the run is {n}; " for n, share in stages.items() if share)
        return (
            f"{first}back-translation ({listed(map('-'.join, self.directions))}), with denoising "
            f"that falls from {options.denoise_share:.0%} of batches to none"
        )

    # Data

    @cached_property
    def _words(self) -> Words:
        return Words(self.tokenizer)

    @property
    def _longest(self) -> int:
        """The most tokens of a line, and of its source. One is kept for the tag."""
        return max(1, min(self.options.src_maxlen, self.options.tgt_maxlen) - 1)

    def _others(self, language: str) -> list[str]:
        return [origin for origin, target in self.directions if target == language]

    def feeds(self, corpus: Corpus) -> list[Feed]:
        """Return a feed for each language. Validation also takes the sides of pairs."""
        plain = corpus.only(is_plain) if self.training else corpus
        lines = {name: plain.sentences(name) for name in plain.languages if self._others(name)}
        if self.training:
            if idle := [name for name in plain.languages if name not in lines]:
                warn(f"--directions leaves the text in {listed(idle)} out of back-translation")
            self._prepare(corpus, {name: own.cut(self._longest) for name, own in lines.items()})
        feeds = [self._feed(name, own) for name, own in lines.items() if own.lengths.any()]
        if self.training or has_real_pairs(self.options):
            return feeds
        return super().feeds(corpus) + feeds

    def _feed(self, language: str, lines: Spans) -> Feed:
        pieces, notes = lines.cut(self._longest), []
        extra = (
            pieces.lengths + self.layout.controls_in_row
        )  # a source is about as long as its target
        buckets = BucketIterator(pieces, extra_tokens=extra, **self.batching())
        if self.training:
            notes.append(f"{np.count_nonzero(lines.lengths):,} lines to back-translate")
            if long := int((lines.lengths > self._longest).sum()):
                notes.append(f"{long:,} of them are cut into pieces of {self._longest} tokens")
            lists = (own for pair, own in self._word_lists.items() if language in pair)
            notes += [own.examples(language) for own in lists]
        return Feed((language,), buckets, "; ".join(notes), synthetic=True)

    def _prepare(self, corpus: Corpus, lines: Mapping[str, Spans]) -> None:
        """Find the pairs of languages that have real pairs, and make the word lists."""
        options = self.options
        self._paired = {*map(frozenset, corpus.language_pairs * has_real_pairs(options))}
        self._word_lists: dict[frozenset[str], WordList] = {}
        for pair in self.languages.pairs:
            if pair not in self.directions or not lines.keys() & {*pair}:
                continue
            if options.word_list_share and lines.keys() >= {*pair}:
                texts, cache = [lines[name] for name in pair], Cache(options.cache_dir)
                found = WordList(self._words, pair, texts, corpus, cache)
                self._word_lists[frozenset(pair)] = found
                if warning := found.warning():
                    log.warning("%s", warning)
            elif options.word_list_share:
                log.warning(
                    "A word list for %s-%s needs plain text in both, so that stage denoises.", *pair
                )
            elif frozenset(pair) not in self._paired and not options.init:
                log.warning(
                    "From random weights and with no %s-%s pairs, back-translation tends to copy. "
                    "--preset unsupervised starts it from a word list.", *pair,
                )  # fmt: skip
        if not has_real_pairs(options):
            self._warn_of_unused_pairs(corpus)

    def _warn_of_unused_pairs(self, corpus: Corpus) -> None:
        dictionary = corpus.only(lambda each: each.role == DICTIONARY)
        for pair in dictionary.language_pairs:
            guards.warn_if_swapped(self, dictionary, pair, DICTIONARY)
            is_used = frozenset(pair) in self._word_lists
            unused = sum(not (is_used and is_entry(row)) for row in dictionary.pair_texts(*pair))
            if unused:
                log.warning(
                    "%s %s-%s pairs are not trained on. A dictionary of words serves --preset "
                    "unsupervised, and sentences need --task translation+backtranslation.",
                    f"{unused:,}", *pair,
                )  # fmt: skip
        paths = [source.paths[0] for source in corpus.sources if is_plain(source)]
        for first, second in itertools.combinations(paths, 2):
            if first.with_suffix("") == second.with_suffix(""):
                log.warning(
                    "%s and %s are read as unaligned texts. If their lines translate each other, "
                    "--task translation learns far more from them.", first.name, second.name,
                )  # fmt: skip

    # Training

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """Build the objective that the schedule draws. Validation denoises, and scores pairs."""
        if len(sides) == 2:
            by_language, directions = dict(zip(languages, sides, strict=True)), self.directions
            scored = (each for each in directions if {*each} == {*languages})
            return [self.pair_batch(by_language[a], by_language[b], (a, b)) for a, b in scored]
        (target,), (language,) = sides, languages
        chance = random.Random(int(torch.randint(2**62, (), generator=rng)))
        direction = chance.choice(self._others(language)), language
        objective = self._objective(direction, chance) if self.training else "denoising"
        if objective == "masked":
            return [self._masked(target, language, rng)]
        if objective == "denoising":
            batch = self.pair_batch(self._words.noised(target, rng), target, (language, language))
            return [dataclasses.replace(batch, name=f"denoising/{language}")]
        if objective == "word_by_word":
            source = self._word_lists[frozenset(direction)].translate(target, language, chance)
            source = self._words.noised(source[:, : self._longest], rng)
        else:
            source = self._translated(target, direction[::-1])
        if frozenset(direction) in self._paired:  # only beside real sources does a tag say anything
            source = tagged(self, source)
        batch = self.pair_batch(source, target, direction)
        return [dataclasses.replace(batch, name=f"{objective}/{'-'.join(direction)}")]

    def _objective(self, direction: Direction, chance: random.Random) -> str:
        options, spent = self.options, self.budget_spent
        if spent < options.masked_share:
            return "masked"
        if spent < (start := options.masked_share + options.word_list_share):
            return "word_by_word" if frozenset(direction) in self._word_lists else "denoising"
        left = (1 - spent) / (1 - start)
        return (
            "denoising" if chance.random() < options.denoise_share * left**2 else "backtranslation"
        )

    def _masked(self, lines: Tensor, language: str, rng: torch.Generator | None) -> Batch:
        before, after = self.layout.around_sentence()
        batch = self.layout.pack([[before, lines, after]], [language])
        tokens, targets = self.mask(batch.tokens, rng)
        return dataclasses.replace(batch, name=f"masked/{language}", tokens=tokens, targets=targets)

    @torch.no_grad()
    def _translated(self, lines: Tensor, direction: Direction) -> Tensor:
        """Translate padded rows greedily, without dropout, and away from their own language."""
        prompts = []
        for prompt in prefix_prompts(self.layout.translation_rows(lines, lines[:, :0], direction)):
            max_new = min(round(_LONGEST_RATIO * len(prompt.ids)), self._longest)
            prompts.append(dataclasses.replace(prompt, max_new=max_new))
        bias = off_target_bias(self.languages, direction, _GREEDY.off_target_penalty)
        search = dataclasses.replace(plan_search(_GREEDY, self.tokenizer), bias=bias)
        self.transformer.eval()
        try:
            found = generate(
                self.transformer, prompts, search, self.options.micro_batch_size or len(prompts)
            )
        finally:
            self.transformer.train()
        rows = [torch.tensor(best.ids, dtype=torch.long) for (best,) in found]
        return pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.pad_id)

    # Scoring

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        asked = {*request.metrics} or {metric.name for metric in declared_metrics(type(self))}
        scores: dict[str, float | str] = {}
        if self.translates and asked & {each.name for each in TranslationLM.metrics}:
            scores |= super().evaluate(corpus, request)
        if not request.limit and not asked & {each.name for each in self.metrics}:
            return scores
        # Where references tell more, `xlm evaluate` gives these scores only if asked.
        referenced = [] if request.metrics else [*map(set, corpus.language_pairs)]
        only = request.to and self.languages.find(request.to, "--to")
        limit = request.limit and min(
            request.limit, max(20, _GUARDED_LINES // len(self.directions))
        )
        for origin, target in self.directions:
            if only not in (None, target) or {origin, target} in referenced:
                continue
            if not (sources := self._lines(corpus, origin, limit)):
                continue
            written = self.translations(sources, request.decoding(lang=origin, to=target))
            found = guards.output_scores(self, (origin, target), sources, written)
            if asked & {guards.ROUND_TRIP.name, guards.ROUND_TRIP_GAIN.name}:
                fitting = [self._shortened(text) for text in written]
                back = self.translations(fitting, request.decoding(lang=target, to=origin))
                found |= guards.round_trip_scores(sources, written, back)
            scores |= {f"backtranslation/{origin}-{target}/{name}": s for name, s in found.items()}
        return scores

    def _lines(self, corpus: Corpus, language: str, limit: int | None) -> list[str]:
        """Return a language's lines, or `limit` evenly spread ones, cut to the model's length."""
        blocks = corpus.blocks(lambda source: language in source.languages)
        sides = (rows.sides[source.languages.index(language)] for source, rows in blocks)
        lines = [line for side in sides for line in side if line]
        step = max(1, len(lines) // limit) if limit else 1
        return [self._shortened(line) for line in lines[::step][:limit]]

    def _shortened(self, text: str) -> str:
        while (tokens := len(self.tokenizer.encode(text))) > self._longest:
            text = text[: len(text) * self._longest // tokens]
        return text

    def warnings(self, scores: Mapping[str, float]) -> list[str]:
        return guards.collapse_warnings(scores) if self.budget_spent >= _EARLY else []

    def calibrate(self, corpus: Corpus) -> dict[str, Any]:
        return super().calibrate(corpus) if self.translates else {}

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        if not self.translates:
            return None
        if len(sides) == 2:
            return super().example(sides, languages)
        return Example(self.tokenizer.decode(sides[0]), "", self._others(languages[0])[0])
