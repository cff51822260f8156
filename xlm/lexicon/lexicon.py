"""`Lexicon`: one direction's translations of each word, as a checkpoint stores them."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xlm.lexicon.counts import LEFT_OUT, MOST_TRANSLATIONS, Counts, Weights, context_keys
from xlm.lexicon.guessing import Guesser, Habits
from xlm.lexicon.words import (
    CODE,
    NAME,
    OPENING,
    Word,
    WordSplitter,
    capitalised,
    folded,
    is_opener,
    is_punctuation,
)

_GUESS_PRIOR = 0.15  # Guesses count for at most this many occurrences of the word itself,
_CONTEXT_PRIOR = 3.0  # and the word's translations anywhere for this many beside one neighbour.
_ORDER_PRIOR = 5.0  # the same for the usual order of all words, against that of one
_CODE_PRIOR = 2.0  # the same for copying a number or a link, which an odd pair must not stop
_WELL_KNOWN = 3.0  # occurrences, beside which guesses would be too light to matter
_REMEMBERED_WORDS = 2**15
_LEAST_LISTED = 0.05  # probability, for a word's further translations


class Entry(NamedTuple):
    """A row of the word list."""

    source: str
    target: str
    probability: float
    count: float  # type: ignore[assignment]  # of this translation; a doubtful link is less than 1


class Lexicon:
    """It is kept packed, and unpacked at its first use: most runs only pass it on."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self.translations_alone = lru_cache(_REMEMBERED_WORDS)(self._translations_alone)

    @classmethod
    def of(cls, counts: Counts, habits: Habits, pieces: Sequence[str]) -> "Lexicon":
        """`pieces` are the words of any script without spaces."""
        fields = {"counts": vars(counts), "habits": vars(habits), "pieces": list(pieces)}
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
        return cls(zlib.compress(text.encode(), level=1))

    def __reduce__(self) -> tuple[type["Lexicon"], tuple[bytes]]:
        return Lexicon, (self._packed,)

    def joined(self, earlier: "Lexicon") -> "Lexicon":
        """Return this lexicon with the words of an `earlier` one too."""
        pieces = dict.fromkeys([*self._fields["pieces"], *earlier._fields["pieces"]])
        counts = self.counts.joined(earlier.counts)
        larger = self if self.words >= earlier.words else earlier
        return Lexicon.of(counts, Habits(**larger._fields["habits"]), list(pieces))

    def without(self, is_private: Callable[[str], bool]) -> "Lexicon":
        """Return this lexicon without the words and the translations that are private."""
        counts = self.counts.without(is_private)
        return Lexicon.of(counts, Habits(**self._fields["habits"]), self._fields["pieces"])

    @cached_property
    def _fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(zlib.decompress(self._packed))
        return fields

    @cached_property
    def counts(self) -> Counts:
        return Counts(**self._fields["counts"])

    @property
    def words(self) -> int:
        return len(self.counts.occurrences)

    @cached_property
    def split(self) -> WordSplitter:
        return WordSplitter(self._fields["pieces"])

    @cached_property
    def _guesser(self) -> Guesser:
        return Guesser(self.counts, Habits(**self._fields["habits"]))

    # Looking up

    def translations(self, words: Sequence[Word], position: int) -> Weights:
        """Return the probability of each translation of a word, beside its two neighbours."""
        alone = self.translations_alone(words[position])
        weights = dict(alone)
        for key in context_keys(words, position):
            seen = self.counts.in_context.get(key)
            if seen:
                # Bayes' rule, as if the two neighbours were independent.
                for text, probability in alone.items():
                    weights[text] *= seen.get(text, 0) / probability + _CONTEXT_PRIOR
        total = sum(weights.values())
        probabilities: Weights = defaultdict(float)
        for text, weight in weights.items():
            probabilities[self._as_written(text, words, position)] += weight / total
        return probabilities

    def _translations_alone(self, word: Word) -> Weights:
        weights: Weights = defaultdict(float, self.counts.translations.get(word.key, {}))
        if word.shape == CODE and not word.is_punctuation:
            weights[" " + word.text] += _CODE_PRIOR
        elif sum(weights.values()) < _WELL_KNOWN:
            guesses = self._guesser.guesses(word, self._form(word))
            scale = _GUESS_PRIOR / max(1, sum(guesses.values()))
            for text, weight in guesses.items():
                weights[text] += scale * weight
        likeliest = sorted(weights, key=weights.__getitem__, reverse=True)[:MOST_TRANSLATIONS]
        total = sum(weights[text] for text in likeliest)
        return {text: weights[text] / total for text in likeliest if weights[text]}

    def _form(self, word: Word) -> str:
        """Return a word as it would be written, if it did not begin a sentence."""
        if word.is_initial and word.key in self.counts.occurrences:
            return self.counts.forms.get(word.key, folded(word.text[0]) + word.text[1:])
        return word.text

    def _as_written(self, text: str, words: Sequence[Word], position: int) -> str:
        text = self._cased(text, words[position])
        # A text without spaces has one only between two foreign words.
        is_after_copy = position > 0 and words[position - 1].shape in (NAME, OPENING)
        if self.counts.is_spaced or (is_after_copy and words[position].shape == NAME):
            return text
        return text.lstrip()

    def _cased(self, text: str, word: Word) -> str:
        """Pass a word's capitals on to its translation, if they are not the word's usual ones."""
        if word.is_punctuation or word.is_initial:
            return text
        if folded(text.strip()) == word.key:
            return " " + word.text
        if word.shape == NAME and word.key not in self.counts.forms:
            return capitalised(text)
        return text

    def wants_capital(self, first_word: Word) -> bool:
        """Whether a sentence with this first word gets a translation with a capital."""
        return self.counts.capitalises and not first_word.text[0].islower()

    def swap_probability(self, first: Word, second: Word) -> float:
        """Return the probability that two neighbours' translations change places."""
        if first.key == second.key:
            return 0.0
        usual = self._usual_swaps
        odds = (1 - usual) / usual  # Each of the two factors below includes the usual odds.
        for order in (self.counts.late.get(first.key), self.counts.early.get(second.key)):
            swaps, chances = order or (0, 0)
            probability = (swaps + _ORDER_PRIOR * usual) / (chances + _ORDER_PRIOR)
            odds *= probability / (1 - probability)
        return odds / (1 + odds)

    @cached_property
    def _usual_swaps(self) -> float:
        swaps = sum(order[0] for order in self.counts.late.values())
        chances = sum(order[1] for order in self.counts.late.values())
        return (swaps + 1) / (chances + 10)

    # By itself

    def word_for_word(self, line: str) -> str:
        """Replace each word by its likeliest translation, or copy it if it has none."""
        words = self.split(line)
        written = ""
        for position, word in enumerate(words):
            if word.is_punctuation:
                written += self._likeliest_mark(word)
                continue
            translations = self._listed(word.key)
            text = translations[0] if translations else " " + word.text
            text = self._as_written(text, words, position)
            if word.is_initial and self.wants_capital(word):
                text = capitalised(text)
            written += text.lstrip() if position and is_opener(words, position - 1) else text
        return written.strip()

    def lists(self, word: Word) -> bool:
        """Whether the pairs have a translation of it."""
        return bool(self._listed(word.key))

    def _likeliest_mark(self, mark: Word) -> str:
        """Return the mark that mostly stands for this one, as `.` does for `。`, or else itself."""
        weights = self.counts.translations.get(mark.key, {})
        for text, weight in weights.items():
            if text and is_punctuation(text.strip()) and 2 * weight > sum(weights.values()):
                return text
        return mark.key

    def _listed(self, key: str) -> list[str]:
        """Return the translations that the pairs have for a word, the likeliest first."""
        weights = self.counts.translations.get(key, {})
        words = [text for text in weights if text != LEFT_OUT and not is_punctuation(text.strip())]
        return sorted(words, key=weights.__getitem__, reverse=True)

    def entries(self) -> Iterator[Entry]:
        """Yield the word list: the commonest words first, each with its likely translations."""
        occurrences = self.counts.occurrences
        for key in sorted(occurrences, key=lambda key: (-occurrences[key], key)):
            if is_punctuation(key):
                continue
            weights = self.counts.translations[key]
            # Doubtful links add up to less than the word's occurrences, which must show.
            total = max(sum(weights.values()), occurrences[key])
            for rank, text in enumerate(self._listed(key)):
                if rank and weights[text] < _LEAST_LISTED * total:
                    break
                source = self.counts.forms.get(key, key)
                yield Entry(source, text.strip(), weights[text] / total, weights[text])


def lexicons_to_state(lexicons: Mapping[str, Lexicon]) -> dict[str, Tensor]:
    """Return them as tensors of bytes, which whoever only peeks at a checkpoint does not read."""
    state = {}
    for name, lexicon in lexicons.items():
        state[name] = torch.frombuffer(bytearray(lexicon._packed), dtype=torch.uint8)
    return state


def lexicons_from_state(state: Mapping[str, Tensor]) -> dict[str, Lexicon]:
    return {name: Lexicon(packed.numpy().tobytes()) for name, packed in state.items()}
