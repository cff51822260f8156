"""A synthetic sentence: drawn at random, and rendered in English, German and French."""

import random
import re
from collections.abc import Callable, Sequence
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
    """Samples random clauses. It uses only `random()`, which is stable across Python versions."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def _bernoulli(self, probability: float) -> bool:
        return self._random() < probability

    def _pick(self, choices: Sequence[T]) -> T:
        return choices[int(self._random() * len(choices))]

    def _phrase(self, kinds: frozenset[str], determiners: Sequence[str]) -> Phrase:
        noun = self._pick([noun for noun in NOUNS if noun.kind in kinds])
        suitable = [adjective for adjective in ADJECTIVES if noun.kind in adjective.kinds]
        adjective = self._pick(suitable) if self._bernoulli(0.4) else None
        return Phrase(self._pick(determiners), self._bernoulli(0.3), noun, adjective)

    def clause(self, tense: str | None = None) -> Clause:
        """Sample a main clause or, given the main clause's `tense`, one to follow "because"."""
        is_main = tense is None
        tense = tense or self._pick(["present", "present", "past", "past", "future"])
        verb = self._pick(VERBS)
        if self._bernoulli(0.25):
            pronoun = self._pick(["I", "we", "he", "she", "they"])
            subject = Phrase(pronoun, plural=pronoun in ("we", "they"))
        else:
            subject = self._phrase(verb.subjects, ["the", "the", "the", "this", "my", "our"])
        determiners = ["the", "the", "the", "a", "a", "this", "my", "our"]
        thing = self._phrase(verb.objects, determiners) if verb.objects else None
        question = is_main and self._bernoulli(0.15)
        has_reason = is_main and not question and self._bernoulli(0.1)
        has_detail = is_main and not has_reason
        return Clause(
            subject,
            verb,
            thing,
            tense,
            negated=not question and self._bernoulli(0.2),
            question=question,
            place=self._pick(PLACES)
            if has_detail and self._bernoulli(0.25 if thing else 0.8)
            else None,
            time=self._pick(TIMES[tense]) if has_detail and self._bernoulli(0.4) else None,
            time_first=not question and self._bernoulli(0.5),
            reason=self.clause(tense) if has_reason else None,
        )


def _joined(*words: str) -> str:
    return " ".join(filter(None, words))


def _details(clause: Clause, language: int) -> tuple[str, str, str]:
    """Return the fronted time, the later time and the place; "" where there is none."""
    time, place = (each[language] if each else "" for each in (clause.time, clause.place))
    return (time, "", place) if clause.time_first else ("", time, place)


def _person(subject: Phrase, forms: Sequence[str]) -> str:
    """Pick among the forms for I, he, we and they."""
    return forms[2 * subject.plural + (not subject.first_person)]


def _english_phrase(phrase: Phrase | None) -> str:
    if phrase is None or phrase.noun is None:
        return phrase.word if phrase else ""
    adjective = phrase.adjective.english if phrase.adjective else ""
    rest = _joined(adjective, phrase.noun.english[phrase.plural])
    changed = {"a": "", "this": "these"} if phrase.plural else {}
    if not phrase.plural and rest[0] in "aeiou":
        changed = {"a": "an"}
    return _joined(changed.get(phrase.word, phrase.word), rest)


def _english(clause: Clause) -> str:
    base, third, past = clause.verb.english
    subject = _english_phrase(clause.subject)
    helper, alone = {
        "present": _person(clause.subject, [f"do {base}", f"does {third}", *[f"do {base}"] * 2]),
        "past": f"did {past}",
        "future": f"will will {base}",
    }[clause.tense].split(" ", 1)
    if clause.question:
        core = _joined(helper, subject, base)
    else:
        core = _joined(subject, f"{helper} not {base}" if clause.negated else alone)
    opening, time, place = _details(clause, 0)
    reason = f"because {_english(clause.reason)}" if clause.reason else ""
    return _joined(opening, core, _english_phrase(clause.object), place, time, reason)


def _german_phrase(phrase: Phrase, accusative: bool = False, negated: bool = False) -> str:
    if phrase.noun is None:
        return {"I": "ich", "we": "wir", "he": "er"}.get(phrase.word, "sie")
    gender = "p" if phrase.plural else phrase.noun.german_gender
    strong = {"m": "en" if accusative else "er", "f": "e", "n": "es", "p": "e"}[gender]
    ending = "en" if gender == "p" or strong == "en" else "e"
    if phrase.word == "the":
        determiner = {"e": "die", "es": "das"}.get(strong, "d" + strong)
    elif phrase.word == "this":
        determiner = "dies" + strong
    else:
        determiner = {"a": "kein" if negated else "ein", "my": "mein", "our": "unser"}[phrase.word]
        # Where the determiner shows no ending, the adjective does.
        if determiner == "ein" and phrase.plural:
            determiner, ending = "", strong
        elif strong in ("er", "es"):
            ending = strong
        else:
            determiner += strong
    adjective = phrase.adjective.german + ending if phrase.adjective else ""
    return _joined(determiner, adjective, phrase.noun.german[phrase.plural])


def _german(clause: Clause, subordinate: bool = False) -> str:
    infinitive, third, participle = clause.verb.german
    noun = clause.subject.noun
    if infinitive == "essen" and noun and noun.kind == "animal":
        infinitive, third, participle = "fressen", "frisst", "gefressen"
    first = infinitive[:-1].removesuffix("e") + "e"
    forms, last = {
        "present": ((first, third, infinitive, infinitive), ""),
        "past": (("habe", "hat", "haben", "haben"), participle),
        "future": (("werde", "wird", "werden", "werden"), infinitive),
    }[clause.tense]
    finite, subject = _person(clause.subject, forms), _german_phrase(clause.subject)
    thing = _german_phrase(clause.object, True, clause.negated) if clause.object else ""
    opening, time, place = _details(clause, 1)
    if clause.object and clause.object.word == "a":
        middle = _joined(time, place, thing)
    else:
        middle = _joined(thing, time, "nicht" if clause.negated else "", place)
    if subordinate:
        return _joined(subject, middle, last, finite)
    start = (opening, finite, subject) if opening or clause.question else (subject, finite)
    reason = f", weil {_german(clause.reason, subordinate=True)}" if clause.reason else ""
    return _joined(*start, middle, last) + reason


_FRENCH_VOWELS = "aeiouéèâœh"  # no word in the lexicon has an aspirated h
_FRENCH_DETERMINERS = {  # masculine, the same before a vowel, feminine, the same, plural
    "the": ("le", "le", "la", "la", "les"),
    "a": ("un", "un", "une", "une", "des"),
    "this": ("ce", "cet", "cette", "cette", "ces"),
    "my": ("mon", "mon", "ma", "mon", "mes"),
    "our": ("notre", "notre", "notre", "notre", "nos"),
}


def _french_phrase(phrase: Phrase, negated: bool = False) -> str:
    if phrase.noun is None:
        return {"I": "je", "we": "nous", "he": "il", "she": "elle", "they": "ils"}[phrase.word]
    feminine = phrase.noun.french_gender == "f"
    rest = phrase.noun.french[phrase.plural]
    leads = bool(phrase.adjective and phrase.adjective.french_first)
    if phrase.adjective:
        before_vowel = leads and not phrase.plural and rest[0] in _FRENCH_VOWELS
        adjective = phrase.adjective.french[1 if feminine else 2 * before_vowel]
        if phrase.plural and adjective[-1] not in "sx":
            adjective += "x" if adjective.endswith("eau") else "s"
        rest = f"{adjective} {rest}" if leads else f"{rest} {adjective}"
    if phrase.word == "a" and (negated or (phrase.plural and leads)):
        return f"de {rest}"
    form = 4 if phrase.plural else 2 * feminine + (rest[0] in _FRENCH_VOWELS)
    return f"{_FRENCH_DETERMINERS[phrase.word][form]} {rest}"


def _french(clause: Clause) -> str:
    *present, participle, stem = clause.verb.french
    forms, last = {
        "present": (present, ""),
        "past": (["ai", "a", "avons", "ont"], participle),
        "future": ([stem + ending for ending in ("ai", "a", "ons", "ont")], ""),
    }[clause.tense]
    finite = _person(clause.subject, forms)
    opening, time, place = _details(clause, 2)
    text = _joined(
        "est-ce que" if clause.question else opening and opening + ",",
        _french_phrase(clause.subject),
        f"ne {finite} pas" if clause.negated else finite,
        last,
        _french_phrase(clause.object, clause.negated) if clause.object else "",
        place,
        time,
        f"parce que {_french(clause.reason)}" if clause.reason else "",
    )
    return re.sub(rf"\b(l(?=[ea] )|[jnd](?=e )|qu(?=e ))[ea] (?=[{_FRENCH_VOWELS}])", r"\1'", text)


_GRAMMARS: dict[str, Callable[[Clause], str]] = {"en": _english, "de": _german, "fr": _french}


def sentence(clause: Clause, language: str) -> str:
    text = _GRAMMARS[language](clause)
    closing = (" ?" if language == "fr" else "?") if clause.question else "."
    return text[0].upper() + text[1:] + closing
