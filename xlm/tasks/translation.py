"""The translation language model: XLM's TLM, and translating as a prefix LM.

Each update draws one of the two objectives. TLM masks tokens on both sides of a pair; translating
predicts the target from left to right. pairs.py builds the rows of both, and translator.py decodes.
"""

import dataclasses
import itertools
import logging
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import Evaluation, ScoredRows
from xlm.data.converters import PO, XLIFF
from xlm.data.dataset import Corpus
from xlm.data.formats import ParallelText
from xlm.data.iterators import BucketIterator
from xlm.decoding.filling import Filled
from xlm.decoding.prompts import Prompt
from xlm.errors import CheckpointError, DataError, OptionError, listed, warn
from xlm.lexicon.lexicon import Lexicon
from xlm.lexicon.substitution import Substitution
from xlm.metrics.base import BLEU, CHRF, CHRF_PLUS, FLOORS, LENGTH_RATIO
from xlm.metrics.translation import translation_scores
from xlm.nn.loss import Loss
from xlm.segments.segment import Knowledge
from xlm.tasks.batch import Batch, Example, Feed, Output, Request
from xlm.tasks.calibration import COUNTED_PAIRS, calibrate
from xlm.tasks.contrastive import CONTRASTED_SHARE, contrastive_batches, contrastive_loss
from xlm.tasks.defaults import AutoRules, Data
from xlm.tasks.lengths import loses_too_much
from xlm.tasks.lookup import task_classes
from xlm.tasks.masked import MaskedLM, MaskingTask, as_output, fill_masks, split_pair, with_a_mask
from xlm.tasks.pair_lengths import ANY_LENGTH, fitted_limits, fitted_ratio, refuse_lost_pairs
from xlm.tasks.pairs import Direction, PairLayout, one_row, prefix_prompts
from xlm.tasks.translator import Translator, encode_sentence, no_lexicon
from xlm.text.splitters import SYNTHETIC_TAG, language_tag
from xlm.text.tokenizer import MASK

log = logging.getLogger(__name__)

TRANSLATE = "translate"
FILL_PAIR = "fill masks in a pair"

MOST_PAIRS = 10_000  # of languages; each has its own batches, and a multi-way corpus has n² / 2
_TARGET_POSITION = 512  # twice the default --src-maxlen; `resolve` moves it on for long pairs
_CHARACTERS_FOR_DIRECTION = 50_000
MOST_CALIBRATED = 24  # directions; each takes some seconds


class TranslationLM(MaskingTask):
    data = ParallelText
    layout_class = PairLayout
    layout: PairLayout
    metrics = (BLEU, CHRF, CHRF_PLUS, LENGTH_RATIO, FLOORS)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.substitutions: dict[Direction, Substitution] = {}  # A run's setup fills them in.
        self.skips_rdrop = False  # while a timed run has no time for it
        self._known: dict[Direction, Knowledge] = {}

    # Before there is a model

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> AutoRules:
        if not options.translate_share:  # Pure TLM is a masked model.
            return MaskedLM.auto_rules(options)
        # A word's counterpart is found soonest if the word is whole, so the tokens are large.
        # The bound keeps a tiny text's rare words in pieces.
        return AutoRules(
            types=5800,
            type_growth=0.25,
            tokens_per_type=19,
            substitution_share=0.33,
            rdrop_weight=1.5,
            count_init=True,
            topic_share=0.3,
            link_weight=1.0,
        )

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        defaults = fitted_limits(options, data)
        if not options.translate_share:
            return defaults
        tasks = task_classes(options.task).values()
        defaults |= diagonal_defaults(options)
        if all(issubclass(task, TranslationLM) for task in tasks):
            # With no other objective to serve, TLM is only an aid to translating.
            defaults["translate_share"] = 0.9
            back_translates = any(task.decodes_batches for task in tasks)
            has_main_direction = bool(options.directions) or data.names_direction
            if has_main_direction and not _wants_both_directions(data.train, back_translates):
                defaults["reverse_share"] = 0.3

        directions = directions_of(options, data.languages.pairs)
        defaults |= fitted_ratio(data.train, directions)
        if _has_references(data.valid, directions):
            defaults["calibrate"] = len(directions) <= MOST_CALIBRATED
            # A translator's loss turns long before its translations get worse. Beside a
            # classifier or a tagger, though, translating is not what the model is for.
            if all(task.predicts_tokens for task in tasks):
                defaults["best_metric"] = f"valid/{CHRF.name}"
        return defaults

    @classmethod
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[Direction]) -> list[str]:
        tags = sorted({language_tag(target) for _, target in directions_of(options, pairs)})
        if options.synthetic:
            tags.append(SYNTHETIC_TAG)
        return tags

    @classmethod
    def needs_far_heads(cls, options: TrainOptions) -> bool:
        return options.translate_share < 1  # TLM must find a word's counterpart on the other side.

    # What it learns

    @cached_property
    def directions(self) -> list[Direction]:
        return directions_of(self.options, self.languages.pairs)

    @cached_property
    def _directions_by_pair(self) -> dict[frozenset[str], list[Direction]]:
        by_pair: dict[frozenset[str], list[Direction]] = {}
        for direction in self.directions:
            by_pair.setdefault(frozenset(direction), []).append(direction)
        return by_pair

    def _directions_in(self, pair: Sequence[str]) -> list[Direction]:
        """Return the trained directions between two languages, the main one first."""
        return self._directions_by_pair.get(frozenset(pair), [])

    @property
    def translates(self) -> bool:
        return self.options.translate_share > 0

    @property
    def learns_masks(self) -> bool:
        return self.options.translate_share < 1

    def describe(self) -> str:
        options = self.options
        share = options.translate_share
        parts = []
        if share == 0:
            parts.append("pure TLM")
        else:
            directions = listed("-".join(direction) for direction in self.directions)
            translating = f"{share:.0%} of batches translate ({directions})"
            goes_both_ways = any(len(both) > 1 for both in self._directions_by_pair.values())
            if goes_both_ways and options.reverse_share != 0.5:
                translating += f", {options.reverse_share:.0%} of them in reverse"
            parts.append(translating)
        if 0 < share < 1:
            parts.append(f"{1 - share:.0%} are TLM, predicting {options.mask_rate:.0%} of tokens")
        if options.contrastive_weight:
            parts.append(f"{CONTRASTED_SHARE:.0%} also have a contrastive term")
        return "; ".join(parts)

    # What it reads

    def longest_input(self) -> tuple[int, str]:
        both_sides = self.options.src_maxlen + self.options.tgt_maxlen
        return both_sides + self.layout.controls_in_row, "--src-maxlen and --tgt-maxlen together"

    def check_lengths(self, data: Data, chosen: Collection[str]) -> None:
        if self.decodes_batches:  # It reads plain text, and a long line of that in pieces.
            return
        for corpus in (data.train, data.synthetic):
            for pair in corpus.language_pairs:
                if self.learns_masks or self._directions_in(pair):
                    refuse_lost_pairs(corpus, self._as_trained(pair), self.options, data, chosen)

    def _as_trained(self, pair: Direction) -> Direction:
        """Return two languages in the order in which --src-maxlen and --tgt-maxlen apply."""
        return pair if pair in self.languages.pairs else (pair[1], pair[0])

    def check_scored_lengths(self, corpus: Corpus) -> None:
        limits = [(1, longest) for longest in self._longest_sides()]
        for pair in self._language_pairs_in(corpus):
            kept = len(corpus.pairs(*pair, limits).first)
            total = len(corpus.pairs(*pair, ANY_LENGTH).first)
            if loses_too_much(total - kept, total):
                raise DataError(
                    f"{total - kept:,} of the {total:,} {'-'.join(pair)} pairs are too long for "
                    "this model to read at once, and a loss without them would flatter it. Split "
                    "them into sentences, or choose among --metrics chrf bleu retrieval, which "
                    "read them in parts."
                )

    def _longest_sides(self) -> list[int]:
        """Return the limits of a pair's sides. Scores take all that the model can read."""
        limits = [self.options.src_maxlen, self.options.tgt_maxlen]
        if self.training:
            return limits
        return [self.layout.longest_readable(limit) for limit in limits]

    def feeds(self, corpus: Corpus) -> list[Feed]:
        """Return a feed for each pair of languages. It serves both directions, and TLM."""
        feeds = []
        for pair in self._language_pairs_in(corpus):
            feed = self.pair_feed(corpus, pair)
            if feed is not None:
                augment = self.substitutions.get(pair) if self.training else None
                feeds.append(dataclasses.replace(feed, augment=augment))
        return feeds

    def _language_pairs_in(self, corpus: Corpus) -> list[Direction]:
        in_corpus = {frozenset(pair) for pair in corpus.language_pairs}
        available = [pair for pair in self.languages.pairs if frozenset(pair) in in_corpus]
        used = available
        if self.options.translate_share == 1:  # Without TLM, a pair needs a direction to train.
            used = [pair for pair in available if self._directions_in(pair)]
        if len(used) > MOST_PAIRS:
            raise DataError(
                f"the data has {len(used):,} language pairs, and a run takes {MOST_PAIRS:,}. Name "
                "pairs of files, as in en,de=a.en,a.de en,fr=a.en,a.fr."
            )
        unused = set(itertools.chain(*available)) - set(itertools.chain(*used))
        if self.training and unused:
            warn(f"--directions leaves the text in {listed(sorted(unused))} out of translating")
        return used

    def pair_feed(self, corpus: Corpus, pair: Direction, extra_tokens: int = 0) -> Feed | None:
        """Return the pairs that fit, if any. `extra_tokens` will be added to each source."""
        options = self.options
        longest_source, longest_target = self._longest_sides()
        length_limits = [
            (options.src_minlen, longest_source - extra_tokens),
            (options.tgt_minlen, longest_target),
        ]
        pairs = corpus.pairs(pair[0], pair[1], length_limits)
        if not len(pairs.first):
            if not self.training:
                return None
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in pairs.dropped.items())
            message = f"no {'-'.join(pair)} pair is left to train on: {reasons}."
            if any(source.file_layout(0).converter in (PO, XLIFF) for source in corpus.sources):
                message += (
                    " A translation that is marked as fuzzy, a draft or a machine's counts as "
                    "blank. Confirm it in your translation tool."
                )
            raise DataError(message)
        batches = BucketIterator(
            pairs.first,
            pairs.second,
            extra_tokens=self.layout.controls_in_row + extra_tokens,
            **self.batching(),
        )
        return Feed(pair, batches, summary=f"{len(pairs.first):,} pairs", dropped=pairs.dropped)

    # An update

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """Build one randomly chosen objective in training mode, and all in evaluation mode."""
        objective_draw, order_draw = torch.rand(2, generator=rng).tolist()
        directions = self._directions_in(languages)
        if not directions:
            with_tlm = True
        elif not self.training:
            with_tlm = self.options.translate_share < 1
        elif objective_draw >= self.options.translate_share:
            with_tlm = True
            directions = []
        else:
            with_tlm = False
            is_reversed = order_draw >= 1 - self.options.reverse_share
            directions = directions[-1:] if is_reversed else directions[:1]

        texts = dict(zip(languages, sides, strict=True))
        batches = []
        for origin, target in directions:
            batches.append(self.pair_batch(texts[origin], texts[target], (origin, target)))
        if with_tlm:
            batches.append(self._tlm_batch(sides, languages, rng, is_swapped=order_draw < 0.5))
        if self.training and self.options.contrastive_weight:
            batches += contrastive_batches(self.layout, sides, languages, rng)
        return batches

    def pair_batch(self, source: Tensor, target: Tensor, direction: Direction) -> Batch:
        """Build the batch that teaches writing `target` from `source`, both padded ids."""
        options = self.options
        label_smoothing = options.label_smoothing if self.training else 0.0
        batch = self.layout.translation_batch(source, target, direction, label_smoothing)
        if self.training and options.dropout and not self.skips_rdrop:
            return dataclasses.replace(batch, rdrop_weight=options.rdrop_weight)
        return batch

    def _tlm_batch(
        self,
        sides: Sequence[Tensor],
        languages: Sequence[str],
        rng: torch.Generator | None,
        is_swapped: bool,
    ) -> Batch:
        first, second = sides
        if is_swapped:
            rows = self.layout.tlm_rows(second, first, languages[::-1])
        else:
            rows = self.layout.tlm_rows(first, second, languages)
        tokens, targets = self.mask(rows.tokens, rng)
        name = f"tlm/{'-'.join(languages)}"
        return dataclasses.replace(rows, name=name, tokens=tokens, targets=targets)

    def losses(self, batch: Batch) -> dict[str, Loss]:
        if batch.parts is None:  # Only a contrastive batch keeps its two sides apart.
            return super().losses(batch)
        loss = contrastive_loss(self.hidden(batch), batch.parts, self.options.contrastive_weight)
        return {batch.name: loss}

    # Validation

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        only_target = self.languages.find(request.to, "--to") if request.to else None
        metrics = set(request.metrics)
        if request.limit:  # BLEU and chrF cost little beside the decoding, so validation logs both.
            metrics |= {BLEU.name, CHRF.name}

        validated_pairs = {frozenset(pair) for pair in corpus.language_pairs}
        scores: dict[str, float | str] = {}
        for origin, target in self.directions:
            name = f"translation/{origin}-{target}"
            if only_target not in (None, target) or request.subject not in (None, name):
                continue
            # Of a multi-way corpus's many pairs, validation decodes only a few.
            if request.limit and frozenset([origin, target]) not in validated_pairs:
                continue
            evenly = not request.subject
            pairs = self._pairs_to_score(corpus, (origin, target), request.limit, evenly)
            if not pairs:
                continue
            if not request.limit:
                log.info("Translating %s lines from %s into %s", f"{len(pairs):,}", origin, target)
            sources, references = zip(*pairs, strict=True)
            outputs = self.translations(sources, request.decoding(lang=origin, to=target))
            request.rows[name] = ScoredRows(
                [[source] for source in sources], outputs, [[text] for text in references]
            )
            lexicon = self.lexicons.get(f"{origin}-{target}")
            word_for_word = lexicon.word_for_word if lexicon else None
            by_metric = translation_scores(sources, outputs, references, metrics, word_for_word)
            for metric, score in by_metric.items():
                scores[f"{name}/{metric}"] = score
        return scores

    def calibrate(self, corpus: Corpus) -> dict[str, Any]:
        pairs = {}
        for direction in self.directions:
            pairs[direction] = self._pairs_to_score(corpus, direction, COUNTED_PAIRS, evenly=True)
        return calibrate(self.translator(), pairs)

    def _pairs_to_score(
        self, corpus: Corpus, direction: Direction, limit: int | None, evenly: bool
    ) -> list[tuple[str, str]]:
        """Return all pairs, or up to `limit`: `evenly` spread, or the first."""
        pairs = list(corpus.pair_texts(*direction))
        if not limit:
            return pairs
        step = max(1, len(pairs) // limit) if evenly else 1
        return pairs[::step][:limit]

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        texts = [self.tokenizer.decode(ids) for ids in sides]
        directions = self._directions_in(languages)
        if directions:
            origin, target = directions[0]
            source = texts[languages.index(origin)]
            return Example(source, expected=texts[languages.index(target)], to=target)
        first = texts[0].replace("\t", " ")
        second = texts[1].replace("\t", " ")
        masked = with_a_mask(self.tokenizer, first)
        return Example(f"{masked}\t{second}", expected=f"{first}\t{second}")

    # Inference

    def translate(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        """Return `options.num_samples` translations for each request."""
        return self.translator().translate(requests, options)

    def translations(self, sources: Sequence[str], options: GenerateOptions) -> list[str]:
        """Return just the text of each source's one translation."""
        requests = [Request(source, seed=0) for source in sources]
        return [output.text for (output,) in self.translate(requests, options)]

    def direction_of(self, sources: Sequence[str], options: GenerateOptions) -> Direction:
        """Return the one direction in which to translate all of a document's texts."""
        start = " ".join(sources)[:_CHARACTERS_FOR_DIRECTION]
        return self.translator().direction(self.tokenizer.encode(start), options)

    def lexicon(self, origin: str | None, target: str | None) -> Lexicon:
        """Return that of the first direction that fits. None stands for any language."""
        origin = self.languages.find(origin, "--lang") if origin else None
        target = self.languages.find(target, "--to") if target else None
        name = "-".join(self.translator().directions_between(origin, target)[0])
        if name not in self.lexicons:
            raise CheckpointError(no_lexicon(name))
        return self.lexicons[name]

    def translator(self) -> Translator:
        return Translator(
            transformer=self.transformer,
            layout=self.layout,
            directions=self.directions,
            calibration=self.calibration,
            lexicons=self.lexicons,
            ensemble=self.ensemble,
            known=self._known,
        )

    def fill(self, texts: Sequence[str], options: GenerateOptions) -> list[Filled]:
        """Fill the masks of each `first<TAB>second`."""
        tabbed_texts = []
        prompts = []
        for text in texts:
            first, second = split_pair(text) or (text, "")
            tabbed_texts.append(f"{first}\t{second}")
            prompts.append([self._tlm_prompt(first, second, options)])
        return fill_masks(self, tabbed_texts, prompts, options)

    def _tlm_prompt(self, first: str, second: str, options: GenerateOptions) -> Prompt:
        first_ids = encode_sentence(self.layout, first, with_masks=True)
        second_ids = encode_sentence(self.layout, second, with_masks=True)
        first_language = self.layout.language_of(first_ids, options)
        if options.to:
            second_language = self.languages.find(options.to, "--to")
        else:
            others = [name for name in self.languages.names if name != first_language]
            second_language = self.languages.guess(second_ids, among=others)
        languages = (first_language, second_language)
        rows = self.layout.tlm_rows(one_row(first_ids), one_row(second_ids), languages)
        return prefix_prompts(rows)[0]

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        """Return the batch that scores the target of `source<TAB>target`."""
        pair = split_pair(text)
        if pair is None or not self.directions:
            return None
        source = encode_sentence(self.layout, pair[0])
        target = encode_sentence(self.layout, pair[1])
        if not options.to:
            targets = list(dict.fromkeys(language for _, language in self.directions))
            options = dataclasses.replace(options, to=self.languages.guess(target, among=targets))
        direction = self.translator().direction(source, options)
        return [self.pair_batch(one_row(source), one_row(target), direction)]

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        if MASK not in prompt:
            return TRANSLATE if self.translates else None
        return FILL_PAIR if self.learns_masks and split_pair(prompt) else None

    def check_prompt(self, prompt: str, options: GenerateOptions) -> None:
        """Raise if a side of a pair to fill is too long. A source may have any length."""
        pair = split_pair(prompt) if MASK in prompt else None
        for sentence in pair or []:
            encode_sentence(self.layout, sentence, with_masks=True)

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        if job == TRANSLATE:
            return self.translate(requests, options)
        texts = [request.text for request in requests]
        return [[as_output(filled)] for filled in self.fill(texts, options)]


def directions_of(options: TrainOptions, pairs: Sequence[Direction]) -> list[Direction]:
    """Return the directions to train: none for pure TLM, else --directions, else all."""
    possible = {}
    for first, second in pairs:
        possible[f"{first}-{second}"] = (first, second)
        possible[f"{second}-{first}"] = (second, first)
    # A language such as pt_BR may also be written pt-BR.
    by_spelling = {name.replace("_", "-"): direction for name, direction in possible.items()}

    asked = []
    for argument in options.directions:
        for name in argument.replace("_", "-").split(","):
            if name not in by_spelling:
                raise OptionError(f"--directions {name}: the data offers {listed(possible)}.")
            asked.append(by_spelling[name])
    if not options.translate_share:
        return []
    return list(dict.fromkeys(asked or possible.values()))


def diagonal_defaults(options: TrainOptions) -> dict[str, Any]:
    """Return the fixed position of the target, if the model's positions allow one."""
    if options.architecture != "llama" or options.lang_embed:
        return {}
    return {"target_position": _TARGET_POSITION}


def _wants_both_directions(train: Corpus, back_translates: bool) -> bool:
    """Whether the data asks for both directions alike, and not mainly for the one named first."""
    named = {source.languages for source in train.sources}
    for languages in named:
        if len(languages) > 2:
            return True
        # Plain text in the source language is back-translated for the reverse direction.
        if back_translates and len(languages) == 2 and languages[:1] in named:
            return True
    return False


def _has_references(valid: Corpus, directions: Sequence[Direction]) -> bool:
    """Whether validation has a pair to translate."""
    return any(next(valid.pair_texts(*direction), None) for direction in directions)
