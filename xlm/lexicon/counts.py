"""Counting, in aligned pairs, what each source word was translated as.

A translation is a text with its leading space, such as " zu Hause" or ",". The empty one means that
the word was left out.
"""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xlm.lexicon.alignment import Links
from xlm.lexicon.words import CODE, Word, usual_forms

Weights = dict[str, float]  # by translation
Sentence = Sequence[Word]

LEFT_OUT = ""
MOST_TRANSLATIONS = 16  # of a word; its neighbours can raise any of these to the top
_LEAST_LINK = 0.05
_LONE_LINK = 0.3  # A link of the forward direction alone counts for about this much.
_LONGEST_RUN = 4  # target words for one source word; a longer run is a fault of the alignment
# An unlinked word was often translated after all, by a word that could not be told.
_LEFT_OUT_WEIGHT = 0.5
_DICTIONARY_WEIGHT = 3.0  # An entry of the user's counts as this many occurrences.
_LENGTH_PERCENTILES = (5, 95)
_DIGITS = 2  # that are kept of a fractional count


@dataclass
class Counts:
    """One direction's counts, by `Word.key`. Checkpoints store these fields as JSON."""

    occurrences: dict[str, float] = field(default_factory=dict)
    translations: dict[str, Weights] = field(default_factory=dict)
    # The same, after or before one word: see `context_keys`.
    in_context: dict[str, Weights] = field(default_factory=dict)
    # How often a word was translated after the next one, and before the last one: [did, could].
    late: dict[str, list[int]] = field(default_factory=dict)
    early: dict[str, list[int]] = field(default_factory=dict)
    forms: dict[str, str] = field(default_factory=dict)  # of the words that usually have capitals
    capitalises: bool = True  # whether a target begins with a capital if its source does
    is_spaced: bool = True  # whether the targets have spaces between their words
    corpus_words: int = 0  # of all the sources, though only a sample may have been counted
    usual_lengths: list[int] = field(default_factory=lambda: [1, 1])  # of the sources, in words
    is_synthetic: bool = False  # whether the pairs were the model's own translations

    def joined(self, earlier: "Counts") -> "Counts":
        """Add an earlier lexicon. The larger count stays, as both may be of the same pairs."""
        occurrences = dict(earlier.occurrences)
        for key, count in self.occurrences.items():
            occurrences[key] = max(count, occurrences.get(key, 0))
        return dataclasses.replace(
            self,
            occurrences=occurrences,
            translations=_larger_of(self.translations, earlier.translations),
            in_context=_larger_of(self.in_context, earlier.in_context),
            late=_better_counted(self.late, earlier.late),
            early=_better_counted(self.early, earlier.early),
            forms=earlier.forms | self.forms,
            corpus_words=max(self.corpus_words, earlier.corpus_words),
        )

    def without(self, is_private: Callable[[str], bool]) -> "Counts":
        is_private = functools.cache(is_private)
        tables: dict[str, Any] = {}
        for name, table in vars(self).items():
            if not isinstance(table, dict):
                continue
            tables[name] = {}
            for key, entry in table.items():
                if isinstance(entry, dict):
                    entry = {text: weight for text, weight in entry.items() if not is_private(text)}
                    entry = entry or {LEFT_OUT: 1.0}
                if not any(map(is_private, key.split("\t"))):
                    tables[name][key] = entry
        return dataclasses.replace(self, **tables)


def _larger_of(first: Mapping[str, Weights], second: Mapping[str, Weights]) -> dict[str, Weights]:
    joined = {key: dict(weights) for key, weights in second.items()}
    for key, weights in first.items():
        entry = joined.setdefault(key, {})
        for text, weight in weights.items():
            entry[text] = max(weight, entry.get(text, 0))
    return joined


def _better_counted(
    first: Mapping[str, list[int]], second: Mapping[str, list[int]]
) -> dict[str, list[int]]:
    joined = dict(second)
    for key, order in first.items():
        if key not in joined or order[1] >= joined[key][1]:
            joined[key] = order
    return joined


def context_keys(words: Sentence, position: int) -> tuple[str, str]:
    """Return the keys of a word after its left neighbour, and before its right one."""
    key = words[position].key
    left = words[position - 1].key if position else ""
    right = words[position + 1].key if position + 1 < len(words) else ""
    return f"{left}\t{key}\t", f"\t{key}\t{right}\t"


def count(
    sources: Sequence[Sentence],
    targets: Sequence[Sentence],
    links: Sequence[Links],
    dictionary: Sequence[tuple[Word, str]] = (),
) -> Counts:
    """Count one direction. `dictionary` has the user's own translations of single words."""
    target_forms = usual_forms(targets)
    counter = _Counter()
    for source, target, pair_links in zip(sources, targets, links, strict=True):
        texts = []
        for word in target:
            texts.append(target_forms.get(word.key, word.text) if word.is_initial else word.text)
        counter.add_pair(source, target, texts, pair_links)
    for word, translation in dictionary:
        counter.occurrences[word.key] += 1
        counter.translations[word.key][" " + translation] += _DICTIONARY_WEIGHT

    translations = {key: _likeliest(weights) for key, weights in counter.translations.items()}
    in_context = {}
    for key, weights in counter.in_context.items():
        word_key = key.split("\t")[1]
        anywhere = translations[word_key]
        kept = {text: round(weights[text], _DIGITS) for text in weights if text in anywhere}
        # The neighbours of a word that occurs once, or has one translation, tell nothing more.
        if kept and counter.occurrences[word_key] > 1 and len(anywhere) > 1:
            in_context[key] = kept
    forms = usual_forms(sources)
    lengths = np.percentile([len(source) for source in sources] or [1], _LENGTH_PERCENTILES)
    return Counts(
        occurrences=dict(counter.occurrences),
        translations=translations,
        in_context=in_context,
        late=dict(counter.late),
        early=dict(counter.early),
        forms={key: form for key, form in forms.items() if form != key.strip()},
        capitalises=_capitalises(sources, targets),
        is_spaced=_is_spaced(targets),
        usual_lengths=[round(length) for length in lengths],
    )


@dataclass(frozen=True)
class _Run:
    """The neighbouring target words that translate one source word."""

    confidence: float
    start: int
    end: int


class _Counter:
    def __init__(self) -> None:
        self.occurrences: Counter[str] = Counter()
        self.translations: dict[str, Weights] = defaultdict(lambda: defaultdict(float))
        self.in_context: dict[str, Weights] = defaultdict(lambda: defaultdict(float))
        self.late: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        self.early: dict[str, list[int]] = defaultdict(lambda: [0, 0])

    def add_pair(
        self, source: Sentence, target: Sentence, texts: Sequence[str], links: Links
    ) -> None:
        """`texts` are the target's words in their usual case."""
        strengths = links.forward * (links.backward + _LONE_LINK) / (1 + _LONE_LINK)
        runs = _runs(source, target, strengths.argmax(1).tolist(), strengths.max(1).tolist())
        for position, word in enumerate(source):
            self.occurrences[word.key] += 1
            translation = LEFT_OUT
            weight = _LEFT_OUT_WEIGHT
            if position in runs:
                run = runs[position]
                translation = _written(target[run.start : run.end], texts[run.start : run.end])
                weight = run.confidence
            self.translations[word.key][translation] += weight
            for key in context_keys(source, position):
                self.in_context[key][translation] += weight

        # A word that occurs once has no other chance, so the weaker links count too.
        indices, positions = np.nonzero(strengths > _LEAST_LINK)
        weights = strengths[indices, positions].tolist()
        for index, position, weight in zip(
            indices.tolist(), positions.tolist(), weights, strict=True
        ):
            if position not in runs or not runs[position].start <= index < runs[position].end:
                translation = _written([target[index]], [texts[index]])
                self.translations[source[position].key][translation] += weight
        self._add_order(source, runs)

    def _add_order(self, source: Sentence, runs: Mapping[int, _Run]) -> None:
        for first, second in itertools.pairwise(sorted(runs)):
            for order in (self.late[source[first].key], self.early[source[second].key]):
                if runs[first].start > runs[second].start:
                    order[0] += 1
                order[1] += 1


def _runs(
    source: Sentence, target: Sentence, owners: list[int], confidences: list[float]
) -> dict[int, _Run]:
    """Return each linked source word's surest run. `owners` are the target words' best links."""
    for index, confidence in enumerate(confidences):
        if confidence <= _LEAST_LINK:
            owners[index] = -1
    # A word without a link is mostly an article or a particle, and goes with the word after it.
    for index in range(len(target) - 1):
        are_words = not (target[index].is_punctuation or target[index + 1].is_punctuation)
        if owners[index] < 0 and are_words:
            owners[index] = owners[index + 1]

    runs: dict[int, _Run] = {}
    for owner, group in itertools.groupby(range(len(target)), key=owners.__getitem__):
        if owner < 0:
            continue
        indices = list(group)
        surest = max(indices, key=confidences.__getitem__)
        # A number or a mark stands for nothing but itself.
        if len(indices) > _LONGEST_RUN or source[owner].shape == CODE:
            indices = [surest]
        # Nor does the comma beside a word belong to its translation.
        indices = [index for index in indices if not target[index].is_punctuation] or [surest]
        surest = max(indices, key=confidences.__getitem__)
        if owner not in runs or confidences[surest] > runs[owner].confidence:
            runs[owner] = _Run(confidences[surest], indices[0], indices[-1] + 1)
    return runs


def _written(words: Sentence, texts: Sequence[str]) -> str:
    """Join words as they were spaced. The first gets a space unless it is punctuation without."""
    first = words[0]
    written = first.key if first.is_punctuation else " " + texts[0]
    for word, text in zip(words[1:], texts[1:], strict=True):
        written += " " + text if word.is_spaced else text
    return written


def _likeliest(weights: Mapping[str, float]) -> Weights:
    ranked = sorted(weights, key=weights.__getitem__, reverse=True)[:MOST_TRANSLATIONS]
    return {text: round(weights[text], _DIGITS) for text in ranked}


def _is_spaced(sentences: Sequence[Sentence]) -> bool:
    spaced = 0
    words = 0
    for sentence in sentences:
        spaced += sum(word.is_spaced for word in sentence[1:])
        words += sum(not word.is_punctuation for word in sentence[1:])
    return 2 * spaced >= words


def _capitalises(sources: Sequence[Sentence], targets: Sequence[Sentence]) -> bool:
    upper = 0
    lower = 0
    for source, target in zip(sources, targets, strict=True):
        if source[0].text[0].islower():
            continue
        if target[0].text[0].isupper():
            upper += 1
        elif target[0].text[0].islower():
            lower += 1
    return upper >= lower
