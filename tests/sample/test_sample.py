import dataclasses

import pytest

from xlm.sample import sample_files
from xlm.sample.grammar import Clause, Phrase, sentence
from xlm.sample.lexicon import ADJECTIVES, NOUNS, PLACES, TIMES, VERBS


def phrase(determiner, noun, adjective=None, plural=False):
    noun = next(each for each in NOUNS if each.english[0] == noun)
    adjective = next((each for each in ADJECTIVES if each.english == adjective), None)
    return Phrase(determiner, plural, noun, adjective)


def verb(english):
    return next(each for each in VERBS if each.english[0] == english)


BUYING = Clause(phrase("the", "man", "old"), verb("buy"), phrase("a", "scarf", "red"), "present")
EATING = Clause(phrase("my", "horse", plural=True), verb("eat"), phrase("this", "egg"), "past")
WAITING = Clause(Phrase("I", False), verb("wait"), None, "present", place=PLACES[0])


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


def test_the_sample_is_seeded_and_varied():
    files = sample_files()
    assert files == sample_files.__wrapped__()
    lines = [line for text in files.values() for line in text.splitlines()]
    assert len(set(lines)) > 0.98 * len(lines)
