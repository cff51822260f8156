"""Guessing the translation of a word that the pairs lack, or have only once or twice.

There are three ways: copying it, respelling it as cognates are respelt, and translating a known
word with the same stem. The pairs' own rare words show how often each way is right.
"""

import bisect
import difflib
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xlm.lexicon.counts import LEFT_OUT, Counts, Weights
from xlm.lexicon.words import NAME, OPENING, PLAIN, Word, folded, without_marks

_RARE = 2  # occurrences, up to which a word is taken to behave like an unseen one
_UNCOMMON = 20  # the same, for respelling and stems, which need more examples
_MOST_EXAMPLES = 6000  # words; this bounds the time that learning them takes
# Outside the training domain, translators borrow more words, and meet more foreign names.
_LEAST_COPY_RATES = {NAME: 0.5, OPENING: 0.2, PLAIN: 0.2}

_SHORTEST_STEM = 4  # letters
_LONGEST_PREFIX = 6
_NEIGHBOURS = 10  # on either side in the alphabet, that may share a word's stem
_MOST_RELATIVES = 5
_LIKENESS_STEPS = 10  # Relatives are told apart by the tenths of their letters that they share.
_RATE_PRIOR = 5  # examples, as which it counts that a relative is right as often as that share
_RELATIVE_PRIOR = 0.5  # added to a relative's count, so that a doubtful one weighs less

_LEAST_COGNATE_LIKENESS = 0.55
# A letter's respelling depends on this many letters to its left and right, the widest last.
_WINDOWS = ((0, 0), (0, 1), (1, 1), (1, 2), (2, 2), (2, 3))
_WINDOW_PRIOR = 3  # examples, as which the next narrower window counts


@dataclass
class Habits:
    """How one direction treats its rare words. Checkpoints store these fields as JSON."""

    copy_rates: dict[str, float] = field(default_factory=dict)  # by `Word.shape`
    cognate_rate: float = 0.0  # of plain words, copied or respelt
    # How often a relative's translation has the right stem: [did, could], by `_Relative.kind`.
    relatives: dict[str, list[int]] = field(default_factory=dict)
    spellings: dict[str, dict[str, int]] = field(default_factory=dict)  # by `_windows`


class _Relative(NamedTuple):
    """A listed word that may have the same stem as another."""

    likeness: float  # the share of their letters that the two have in common
    key: str
    differs_in: str  # "ending" or "prefix"

    @property
    def kind(self) -> str:
        return f"{self.differs_in} {int(_LIKENESS_STEPS * self.likeness)}"


class Guesser:
    def __init__(self, counts: Counts, habits: Habits) -> None:
        self._translations = counts.translations
        self._capitalised = counts.forms
        self._habits = habits
        words = [key for key in counts.translations if key[0].isalpha()]
        self._alphabetical = sorted((without_marks(key), key) for key in words)

    def guesses(self, word: Word, form: str) -> Weights:
        """Return translations, with weights. They add up to less than 1 if all are doubtful.

        `form` is how the word would be written within a sentence.
        """
        if word.is_punctuation:
            return {word.key: 1.0}
        rates = self._habits.copy_rates
        copy_rate = max(rates[word.shape], _LEAST_COPY_RATES[word.shape])
        guesses: Weights = defaultdict(float)
        guesses[" " + form] = copy_rate

        respelling_rate = self._habits.cognate_rate - rates[PLAIN]
        if respelling_rate > 0 and word.shape != NAME and word.key.isalpha():
            guesses[" " + self._respelt(word.key)] += respelling_rate * (1 - copy_rate)
        for relative in self.relatives(word.key):
            if word.shape == NAME and relative.key not in self._capitalised:
                continue  # A name that begins like a common word has nothing to do with it.
            right, tried = self._habits.relatives.get(relative.kind, (0, 0))
            rate = (right + _RATE_PRIOR * relative.likeness) / (tried + _RATE_PRIOR)
            translations = self._translations[relative.key]
            total = sum(translations.values()) + _RELATIVE_PRIOR
            for text, weight in translations.items():
                if folded(text.strip()) != relative.key:  # A copy of it would be the wrong word.
                    guesses[text] += rate * (1 - copy_rate) * weight / total
        return guesses

    def relatives(self, key: str) -> list[_Relative]:
        """Return the listed words with another ending, or without a prefix, the nearest first."""
        spelling = without_marks(key)
        if len(spelling) < _SHORTEST_STEM:
            return []
        relatives = []
        place = bisect.bisect_left(self._alphabetical, (spelling, ""))
        neighbours = self._alphabetical[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
        for other, other_key in neighbours:
            if other_key != key and other.startswith(spelling[:_SHORTEST_STEM]):
                shared = len(os.path.commonprefix([spelling, other]))  # noqa: RUF071 (no paths)
                likeness = 2 * shared / (len(spelling) + len(other))
                relatives.append(_Relative(likeness, other_key, "ending"))
        for cut in range(1, min(_LONGEST_PREFIX, len(key) - _SHORTEST_STEM) + 1):
            stem = key[cut:]
            if stem in self._translations:
                relatives.append(_Relative(2 * len(stem) / (len(key) + len(stem)), stem, "prefix"))
        return sorted(relatives, reverse=True)[:_MOST_RELATIVES]

    def _respelt(self, key: str) -> str:
        letters = []
        for position in range(len(key) + 1):
            chances = {key[position : position + 1]: 1.0}
            for window in _windows(key, position):
                seen = self._habits.spellings.get(window)
                if seen is None:
                    break
                total = sum(seen.values()) + _WINDOW_PRIOR
                for text in seen:
                    chances.setdefault(text, 0.0)
                for text, chance in chances.items():
                    chances[text] = (seen.get(text, 0) + _WINDOW_PRIOR * chance) / total
            letters.append(max(chances, key=chances.__getitem__))
        return "".join(letters) or key


def learn_habits(counts: Counts, sources: Sequence[Sequence[Word]]) -> Habits:
    best = {}
    for key, weights in counts.translations.items():
        best[key] = folded(next(iter(weights)).strip())
    words = {}
    for source in sources:
        for word in source:
            words[word.key] = word
    habits = Habits(copy_rates=_copy_rates(counts, list(words.values()), best))

    examples = []
    for key, word in words.items():
        is_plain = key.isalpha() and len(key) >= _SHORTEST_STEM and word.shape == PLAIN
        is_one_word = best[key] != LEFT_OUT and " " not in best[key]
        if is_plain and is_one_word and counts.occurrences[key] <= _UNCOMMON:
            examples.append(key)
    examples = examples[:: 1 + len(examples) // _MOST_EXAMPLES]
    habits.spellings, habits.cognate_rate = _spellings(examples, best)
    habits.relatives = _relative_rates(examples, best, Guesser(counts, habits))
    return habits


def _copy_rates(counts: Counts, words: Sequence[Word], best: Mapping[str, str]) -> dict[str, float]:
    rare: Counter[str] = Counter()
    copied: Counter[str] = Counter()
    for word in words:
        if counts.occurrences[word.key] <= _RARE:
            rare[word.shape] += 1
            if word.key in best[word.key].split():
                copied[word.shape] += 1
    rates = {}
    for shape, prior in _LEAST_COPY_RATES.items():
        rates[shape] = (copied[shape] + prior) / (rare[shape] + 1)
    return rates


def _relative_rates(
    keys: Sequence[str], best: Mapping[str, str], guesser: Guesser
) -> dict[str, list[int]]:
    rates: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for key in keys:
        for relative in guesser.relatives(key):
            guess = best[relative.key]
            if guess not in (LEFT_OUT, relative.key):
                if guess[:_SHORTEST_STEM] in best[key]:
                    rates[relative.kind][0] += 1
                rates[relative.kind][1] += 1
    return dict(rates)


def _spellings(
    keys: Sequence[str], best: Mapping[str, str]
) -> tuple[dict[str, dict[str, int]], float]:
    """Return what each letter of a cognate became, and the share of the words that are cognates."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    cognates = 0
    for key in keys:
        translation = best[key]
        matcher = difflib.SequenceMatcher(None, key, translation)
        if matcher.quick_ratio() < _LEAST_COGNATE_LIKENESS:
            continue
        if matcher.ratio() < _LEAST_COGNATE_LIKENESS:
            continue
        cognates += 1
        became = [""] * (len(key) + 1)  # The last is what was appended.
        for _, start, end, new_start, new_end in matcher.get_opcodes():
            if end - start == new_end - new_start:
                for offset in range(end - start):
                    became[start + offset] += translation[new_start + offset]
            else:
                became[start] += translation[new_start:new_end]
        for position, text in enumerate(became):
            for window in _windows(key, position):
                spellings[window][text] += 1
    repeated = {window: dict(seen) for window, seen in spellings.items() if seen.total() > 1}
    return repeated, cognates / (len(keys) + 1)


def _windows(key: str, position: int) -> list[str]:
    padded = f"^^{key}$$$$"
    middle = position + 2
    return [f"{left}{padded[middle - left : middle + right + 1]}" for left, right in _WINDOWS]
