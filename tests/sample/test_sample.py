import dataclasses
import hashlib

import pytest

from xlm.sample import sample_files, sample_tagged
from xlm.sample.clauses import Clause, Phrase
from xlm.sample.grammar import sentence
from xlm.sample.lexicon import ADJECTIVES, NOUNS, PLACES, TIMES, VERBS

NOUN = {noun.english.singular: noun for noun in NOUNS}
ADJECTIVE = {adjective.english: adjective for adjective in ADJECTIVES}
VERB = {verb.english.base: verb for verb in VERBS}


def phrase(determiner, noun, adjective=None, plural=False):
    return Phrase(determiner, plural, NOUN[noun], ADJECTIVE.get(adjective))


BUYING = Clause(phrase("the", "man", "old"), VERB["buy"], phrase("a", "scarf", "red"), "present")
EATING = Clause(phrase("my", "horse", plural=True), VERB["eat"], phrase("this", "egg"), "past")
WAITING = Clause(Phrase("I", False), VERB["wait"], None, "present", place=PLACES[0])


@pytest.mark.parametrize(
    ("clause", "expected"),
    [
        (
            BUYING,
            "The old man buys a red scarf. Der alte Mann kauft einen roten Schal. "
            "Le vieil homme achète une écharpe rouge.",
        ),
        (
            dataclasses.replace(
                BUYING, tense="future", negated=True, time=TIMES["future"][0], time_first=True
            ),
            "Tomorrow the old man will not buy a red scarf. "
            "Morgen wird der alte Mann keinen roten Schal kaufen. "
            "Demain, le vieil homme n'achètera pas d'écharpe rouge.",
        ),
        (
            dataclasses.replace(EATING, question=True),
            "Did my horses eat this egg? Haben meine Pferde dieses Ei gefressen? "
            "Est-ce que mes chevaux ont mangé cet œuf ?",
        ),
        (
            dataclasses.replace(WAITING, reason=dataclasses.replace(EATING, negated=True)),
            "I wait in the garden because my horses did not eat this egg. "
            "Ich warte im Garten, weil meine Pferde dieses Ei nicht gefressen haben. "
            "J'attends dans le jardin parce que mes chevaux n'ont pas mangé cet œuf.",
        ),
    ],
)
def test_agreement_tense_and_word_order(clause, expected):
    assert " ".join(sentence(clause, language) for language in ("en", "de", "fr")) == expected


def test_the_sample_never_changes():
    """A stored run on the sample resumes only if it finds the same text."""
    text = "".join(sample_files().values())
    assert hashlib.sha256(text.encode()).hexdigest().startswith("949eef5f45f9043b")


def test_the_sample_is_varied():
    lines = "".join(sample_files().values()).splitlines()
    assert len(set(lines)) > 0.98 * len(lines)


def test_the_tagged_spans_are_places_and_times():
    spans = {"LOC": [], "DATE": []}
    for words in sample_tagged(500, seed=0):
        for word, tag in words:
            position, _, kind = tag.partition("-")
            if position == "B":
                spans[kind].append(word.lower())
            elif position == "I":
                spans[kind][-1] += f" {word}"
    times = [*TIMES["present"], *TIMES["past"], *TIMES["future"]]
    assert set(spans["LOC"]) == {place.english for place in PLACES}
    assert set(spans["DATE"]) == {time.english for time in times}
