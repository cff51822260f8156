"""Writing a clause as a sentence of English, German or French."""

import re

from xlm.sample.clauses import Clause, Phrase
from xlm.sample.lexicon import Adjective, Conjugation, NounForms


def sentence(clause: Clause, language: str) -> str:
    """Return the clause in `language` (en, de or fr), capitalised and punctuated."""
    write_clause = {"en": _english, "de": _german, "fr": _french}[language]
    text = write_clause(clause)
    if not clause.question:
        closing = "."
    elif language == "fr":
        closing = " ?"
    else:
        closing = "?"
    return text[0].upper() + text[1:] + closing


def _joined(*words: str) -> str:
    """Join the words with spaces. An empty one stands for a part that the sentence lacks."""
    return " ".join(filter(None, words))


def _time_slots(clause: Clause, time: str) -> tuple[str, str]:
    """Return the time that opens the sentence, and the one that comes later. One is empty."""
    if clause.time_first:
        return time, ""
    return "", time


def _noun_form(phrase: Phrase, forms: NounForms) -> str:
    return forms.plural if phrase.plural else forms.singular


def _verb_form(subject: Phrase, forms: Conjugation) -> str:
    if subject.plural:
        return forms.we if subject.first_person else forms.they
    return forms.i if subject.first_person else forms.he


# English


def _english_phrase(phrase: Phrase) -> str:
    if phrase.noun is None:
        return phrase.word
    adjective = phrase.adjective.english if phrase.adjective else ""
    words = _joined(adjective, _noun_form(phrase, phrase.noun.english))
    determiner = phrase.word
    if determiner == "this" and phrase.plural:
        determiner = "these"
    elif determiner == "a" and phrase.plural:
        determiner = ""
    elif determiner == "a" and words[0] in "aeiou":
        determiner = "an"
    return _joined(determiner, words)


def _english_subject_and_verb(clause: Clause) -> str:
    # A question or a negation needs the auxiliary, and a plain statement has the finite form.
    verb = clause.verb.english
    if clause.tense == "future":
        auxiliary = "will"
        finite = f"will {verb.base}"
    elif clause.tense == "past":
        auxiliary = "did"
        finite = verb.past
    elif clause.subject.plural or clause.subject.first_person:
        auxiliary = "do"
        finite = verb.base
    else:
        auxiliary = "does"
        finite = verb.third_person

    subject = _english_phrase(clause.subject)
    if clause.question:
        return f"{auxiliary} {subject} {verb.base}"
    if clause.negated:
        return f"{subject} {auxiliary} not {verb.base}"
    return f"{subject} {finite}"


def _english(clause: Clause) -> str:
    opening, time = _time_slots(clause, clause.time.english if clause.time else "")
    return _joined(
        opening,
        _english_subject_and_verb(clause),
        _english_phrase(clause.object) if clause.object else "",
        clause.place.english if clause.place else "",
        time,
        f"because {_english(clause.reason)}" if clause.reason else "",
    )


# German

_GERMAN_PRONOUNS = {"I": "ich", "we": "wir", "he": "er", "she": "sie", "they": "sie"}
# The strong ending shows gender, number and case. The definite article goes with it.
_STRONG_ENDINGS = {"m": "er", "f": "e", "n": "es"}
_DEFINITE_ARTICLES = {"er": "der", "en": "den", "e": "die", "es": "das"}
_HABEN = Conjugation("habe", "hat", "haben", "haben")
_WERDEN = Conjugation("werde", "wird", "werden", "werden")


def _german_phrase(phrase: Phrase, accusative: bool = False, negated: bool = False) -> str:
    if phrase.noun is None:
        return _GERMAN_PRONOUNS[phrase.word]
    if phrase.plural:
        strong_ending = "e"
    elif accusative and phrase.noun.german_gender == "m":
        strong_ending = "en"
    else:
        strong_ending = _STRONG_ENDINGS[phrase.noun.german_gender]

    # The adjective takes the strong ending if the determiner does not show it.
    determiner, shows_ending = _german_determiner(phrase, strong_ending, negated)
    if not shows_ending:
        ending = strong_ending
    elif phrase.plural or strong_ending == "en":
        ending = "en"
    else:
        ending = "e"
    adjective = phrase.adjective.german + ending if phrase.adjective else ""
    return _joined(determiner, adjective, _noun_form(phrase, phrase.noun.german))


def _german_determiner(phrase: Phrase, strong_ending: str, negated: bool) -> tuple[str, bool]:
    """Return the determiner, and whether it shows the `strong_ending`."""
    if phrase.word == "the":
        return _DEFINITE_ARTICLES[strong_ending], True
    if phrase.word == "this":
        return "dies" + strong_ending, True
    stem = {"a": "kein" if negated else "ein", "my": "mein", "our": "unser"}[phrase.word]
    if stem == "ein" and phrase.plural:
        return "", False
    if strong_ending in ("er", "es"):
        return stem, False
    return stem + strong_ending, True


def _german_verbs(clause: Clause) -> tuple[str, str]:
    """Return the finite verb, and the participle or infinitive that ends the clause, if any."""
    infinitive, third_person, participle = clause.verb.german
    noun = clause.subject.noun
    if infinitive == "essen" and noun and noun.kind == "animal":
        infinitive = "fressen"
        third_person = "frisst"
        participle = "gefressen"

    if clause.tense == "past":
        return _verb_form(clause.subject, _HABEN), participle
    if clause.tense == "future":
        return _verb_form(clause.subject, _WERDEN), infinitive
    stem = infinitive.removesuffix("n").removesuffix("e")  # kauf-en, but fütter-n
    present = Conjugation(i=stem + "e", he=third_person, we=infinitive, they=infinitive)
    return _verb_form(clause.subject, present), ""


def _german(clause: Clause, subordinate: bool = False) -> str:
    subject = _german_phrase(clause.subject)
    finite, nonfinite = _german_verbs(clause)
    opening, time = _time_slots(clause, clause.time.german if clause.time else "")
    place = clause.place.german if clause.place else ""
    direct_object = ""
    if clause.object:
        direct_object = _german_phrase(clause.object, accusative=True, negated=clause.negated)

    # An indefinite object comes late, and its "kein" negates the clause in place of "nicht".
    if clause.object and clause.object.word == "a":
        middle = _joined(time, place, direct_object)
    else:
        middle = _joined(direct_object, time, "nicht" if clause.negated else "", place)

    # The finite verb is last in a subordinate clause, first in a question, and otherwise second.
    if subordinate:
        return _joined(subject, middle, nonfinite, finite)
    if opening or clause.question:
        text = _joined(opening, finite, subject, middle, nonfinite)
    else:
        text = _joined(subject, finite, middle, nonfinite)
    if clause.reason:
        text += f", weil {_german(clause.reason, subordinate=True)}"
    return text


# French

_FRENCH_VOWELS = "aeiouéèâœh"  # no word in the lexicon has an aspirated h
_FRENCH_PRONOUNS = {"I": "je", "we": "nous", "he": "il", "she": "elle", "they": "ils"}
_FRENCH_DETERMINERS = {  # masculine, feminine, plural
    "the": ("le", "la", "les"),
    "a": ("un", "une", "des"),
    "this": ("ce", "cette", "ces"),
    "my": ("mon", "ma", "mes"),
    "our": ("notre", "notre", "nos"),
}
_DETERMINERS_BEFORE_VOWEL = {"ce": "cet", "ma": "mon"}
# These words lose their own vowel before another: l'ami, j'attends, qu'il.
_ELIDED = re.compile(rf"\b(le|la|je|ne|de|que) (?=[{_FRENCH_VOWELS}])")
_AVOIR = Conjugation("ai", "a", "avons", "ont")
_FUTURE_ENDINGS = Conjugation("ai", "a", "ons", "ont")


def _french_adjective(adjective: Adjective, feminine: bool, plural: bool, noun: str) -> str:
    forms = adjective.french
    if feminine:
        word = forms.feminine
    elif adjective.french_first and not plural and noun[0] in _FRENCH_VOWELS:
        word = forms.before_vowel
    else:
        word = forms.masculine
    if plural and not word.endswith(("s", "x")):
        word += "x" if word.endswith("eau") else "s"
    return word


def _french_phrase(phrase: Phrase, negated: bool = False) -> str:
    if phrase.noun is None:
        return _FRENCH_PRONOUNS[phrase.word]
    is_feminine = phrase.noun.french_gender == "f"
    words = _noun_form(phrase, phrase.noun.french)
    adjective_first = False
    if phrase.adjective:
        adjective = _french_adjective(phrase.adjective, is_feminine, phrase.plural, noun=words)
        adjective_first = phrase.adjective.french_first
        words = f"{adjective} {words}" if adjective_first else f"{words} {adjective}"

    masculine, feminine, plural = _FRENCH_DETERMINERS[phrase.word]
    if phrase.word == "a" and (negated or (phrase.plural and adjective_first)):
        determiner = "de"  # as in "pas de pommes" and "de petites pommes"
    elif phrase.plural:
        determiner = plural
    else:
        determiner = feminine if is_feminine else masculine
        if words[0] in _FRENCH_VOWELS:
            determiner = _DETERMINERS_BEFORE_VOWEL.get(determiner, determiner)
    return f"{determiner} {words}"


def _french_verbs(clause: Clause) -> str:
    verb = clause.verb.french
    participle = ""
    if clause.tense == "past":
        finite = _verb_form(clause.subject, _AVOIR)
        participle = verb.participle
    elif clause.tense == "future":
        finite = verb.future_stem + _verb_form(clause.subject, _FUTURE_ENDINGS)
    else:
        finite = _verb_form(clause.subject, verb.present)
    if clause.negated:
        finite = f"ne {finite} pas"
    return _joined(finite, participle)


def _french(clause: Clause) -> str:
    opening, time = _time_slots(clause, clause.time.french if clause.time else "")
    if clause.question:
        opening = "est-ce que"
    elif opening:
        opening += ","
    text = _joined(
        opening,
        _french_phrase(clause.subject),
        _french_verbs(clause),
        _french_phrase(clause.object, clause.negated) if clause.object else "",
        clause.place.french if clause.place else "",
        time,
        f"parce que {_french(clause.reason)}" if clause.reason else "",
    )
    return _ELIDED.sub(lambda match: match[1][:-1] + "'", text)
