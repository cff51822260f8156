"""What a synthetic sentence says, drawn at random before any language spells it out."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from xlm.sample.lexicon import ADJECTIVES, NOUNS, PLACES, TIMES, VERBS, Adjective, Noun, Verb

T = TypeVar("T")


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
    tense: str
    negated: bool = False
    question: bool = False
    place: Sequence[str] | None = None
    time: Sequence[str] | None = None
    time_first: bool = False
    reason: "Clause | None" = None


class Imagination:
    """Uses only `random()`, whose sequence Python keeps the same from version to version."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def _chance(self, probability: float) -> bool:
        return self._random() < probability

    def _pick(self, choices: Sequence[T]) -> T:
        return choices[int(self._random() * len(choices))]

    def _phrase(self, kinds: frozenset[str], determiners: Sequence[str]) -> Phrase:
        noun = self._pick([noun for noun in NOUNS if noun.kind in kinds])
        suitable = [adjective for adjective in ADJECTIVES if noun.kind in adjective.kinds]
        adjective = self._pick(suitable) if self._chance(0.4) else None
        return Phrase(self._pick(determiners), self._chance(0.3), noun, adjective)

    def clause(self, tense: str | None = None) -> Clause:
        """A sentence; or, given the main clause's `tense`, a reason to follow "because"."""
        is_main = tense is None
        tense = tense or self._pick(["present", "present", "past", "past", "future"])
        verb = self._pick(VERBS)
        if self._chance(0.25):
            pronoun = self._pick(["I", "we", "he", "she", "they"])
            subject = Phrase(pronoun, plural=pronoun in ("we", "they"))
        else:
            subject = self._phrase(verb.subjects, ["the", "the", "the", "this", "my", "our"])
        determiners = ["the", "the", "the", "a", "a", "this", "my", "our"]
        thing = self._phrase(verb.objects, determiners) if verb.objects else None
        question = is_main and self._chance(0.15)
        has_reason = is_main and not question and self._chance(0.1)
        has_detail = is_main and not has_reason
        return Clause(
            subject,
            verb,
            thing,
            tense,
            negated=not question and self._chance(0.2),
            question=question,
            place=self._pick(PLACES)
            if has_detail and self._chance(0.25 if thing else 0.8)
            else None,
            time=self._pick(TIMES[tense]) if has_detail and self._chance(0.4) else None,
            time_first=not question and self._chance(0.5),
            reason=self.clause(tense) if has_reason else None,
        )
