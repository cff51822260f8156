"""What a synthetic sentence says, in no particular language, and drawing that at random."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from xlm.sample.lexicon import (
    ADJECTIVES,
    NOUNS,
    PLACES,
    TIMES,
    VERBS,
    Adjective,
    Adverbial,
    Noun,
    Verb,
)

T = TypeVar("T")

# An entry that is listed twice is drawn twice as often.
_TENSES = ("present", "present", "past", "past", "future")
_PRONOUNS = ("I", "we", "he", "she", "they")
_SUBJECT_DETERMINERS = ("the", "the", "the", "this", "my", "our")
_OBJECT_DETERMINERS = ("the", "the", "the", "a", "a", "this", "my", "our")


@dataclass(frozen=True)
class Phrase:
    """A noun phrase; or, without a noun, the pronoun I, we, he, she or they."""

    word: str  # the English determiner (the, a, this, my, our) or pronoun
    plural: bool
    noun: Noun | None = None
    adjective: Adjective | None = None

    @property
    def first_person(self) -> bool:
        return self.word in ("I", "we")


@dataclass(frozen=True)
class Clause:
    subject: Phrase
    verb: Verb
    object: Phrase | None
    tense: str  # present, past or future
    negated: bool = False
    question: bool = False
    place: Adverbial | None = None
    time: Adverbial | None = None
    time_first: bool = False  # whether the time opens the sentence
    reason: "Clause | None" = None  # follows "because"


class ClauseSampler:
    """Draws random clauses. The probabilities only make the text varied, and model no real one.

    It uses only `random()`, which is stable across Python versions. Every draw counts: adding one,
    or changing their order, changes the whole sample.
    """

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def clause(self) -> Clause:
        tense = self._pick(_TENSES)
        verb = self._pick(VERBS)
        subject = self._subject_of(verb)
        direct_object = self._object_of(verb)
        question = self._chance(0.15)
        has_reason = not question and self._chance(0.1)
        negated = not question and self._chance(0.2)

        # A clause with a reason is long enough without a place or a time.
        place = None
        time = None
        if not has_reason:
            # Without an object, a clause needs a place more often, to be more than two words.
            if self._chance(0.25 if direct_object else 0.8):
                place = self._pick(PLACES)
            if self._chance(0.4):
                time = self._pick(TIMES[tense])
        time_first = not question and self._chance(0.5)

        return Clause(
            subject=subject,
            verb=verb,
            object=direct_object,
            tense=tense,
            negated=negated,
            question=question,
            place=place,
            time=time,
            time_first=time_first,
            reason=self._reason(tense) if has_reason else None,
        )

    def _reason(self, tense: str) -> Clause:
        """Draw a clause to follow "because": a statement without a place, a time or a reason."""
        verb = self._pick(VERBS)
        subject = self._subject_of(verb)
        direct_object = self._object_of(verb)
        negated = self._chance(0.2)
        time_first = self._chance(0.5)  # It has no effect here, but later draws depend on it.
        return Clause(subject, verb, direct_object, tense, negated=negated, time_first=time_first)

    def _subject_of(self, verb: Verb) -> Phrase:
        if self._chance(0.25):
            pronoun = self._pick(_PRONOUNS)
            return Phrase(pronoun, plural=pronoun in ("we", "they"))
        return self._noun_phrase(verb.subjects, _SUBJECT_DETERMINERS)

    def _object_of(self, verb: Verb) -> Phrase | None:
        if not verb.objects:
            return None
        return self._noun_phrase(verb.objects, _OBJECT_DETERMINERS)

    def _noun_phrase(self, kinds: frozenset[str], determiners: Sequence[str]) -> Phrase:
        noun = self._pick([noun for noun in NOUNS if noun.kind in kinds])
        adjective = None
        if self._chance(0.4):
            adjective = self._pick([word for word in ADJECTIVES if noun.kind in word.kinds])
        determiner = self._pick(determiners)
        plural = self._chance(0.3)
        return Phrase(determiner, plural, noun, adjective)

    def _chance(self, probability: float) -> bool:
        return self._random() < probability

    def _pick(self, choices: Sequence[T]) -> T:
        return choices[int(self._random() * len(choices))]
