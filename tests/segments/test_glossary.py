import openpyxl
import pytest

import xlm
from tests.support import write

TEXT = "The red dog sees the horse."
TRANSLATION = "El can bermejo ve el horse."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "red dog\tcan bermejo\ndog\tchucho\nhorse\n"),
        ("a.txt", "\ufeffhorse\t\r\n\r\n red  dog \t can bermejo\r\n"),
        ("a.csv", 'source,target,note\nred dog,can bermejo,"a, b"\nhorse,,\n'),
        ("a.csv", "red\tdog,can bermejo\nhorse,\ncat,gata\n"),
        ("a.csv", "sep=;\nOur terms;\nSpanish;English\ncan bermejo;red dog\n;horse\n"),
        ("a.txt", "red dog\tcan bermejo\nhorse\thorse\n".encode("utf-16")),
        ("a.tsv", "English\tinglés\nred dog\tcan bermejo\nhorse\n"),
    ],
)
def test_a_glossary_as_users_save_it(toy, name, content):
    assert toy.translate(TEXT, to="es", glossary=write(name, content)) == TRANSLATION


def test_a_workbook(toy):
    workbook = openpyxl.Workbook()
    for row in (["en", "es"], ["red dog", "can bermejo"], ["horse"]):
        workbook.active.append(row)
    workbook.save("a.xlsx")
    assert toy.translate(TEXT, to="es", glossary="a.xlsx") == TRANSLATION


@pytest.mark.parametrize("search", [{}, {"lexicon_weight": 0}, {"temperature": 2, "seed": 1}])
def test_every_term_is_in_the_output(toy, search):
    glossary = write("a.tsv", "dog\tЖучка\ncat\tminino\nWindows 11\nRed Cross\tCruz Roja\n")
    text = "The DOG sees the cat, Windows 11, the cat and the Red Cross."
    output = toy.translate(text, to="es", glossary=glossary, **search)
    for term in ("Жучка", "Windows 11", "Cruz Roja"):
        assert output.count(term) == 1
    assert output.lower().count("minino") >= 2


def test_a_term_is_a_whole_word_with_its_capitals_and_no_part_of_a_link(toy):
    glossary = write("a.tsv", "Red\tRojas\ncat\tminino\nors\tx\n")
    text = "The red horse sees www.cat.org."
    assert toy.translate(text, to="es", glossary=glossary) == "El caballo rojo ve www.cat.org."
    assert toy.translate("Cat", to="es", lang="en", glossary=glossary) == "Minino"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("dog\tcan\ndog\tchucho\n", "lines 1 and 2: 'dog' has two translations"),
        ("dog = can\ncat = minino\n", "Put a tab between"),
        ("en\tfr\ndog\tchien\n", "has the columns en, fr"),
        ("\n", "has no terms"),
        ('{"dog": "can"}', "not a table of terms"),
    ],
)
def test_a_bad_glossary_is_refused(toy, content, message):
    with pytest.raises(xlm.DataError, match=message):
        toy.translate(TEXT, to="es", glossary=write("a.txt", content))


def test_the_output_cannot_replace_the_glossary(toy, cli):
    glossary = write("a.tsv", "dog\tcan\n")
    flags = ["--prompt", TEXT, "--glossary", glossary, "--output", glossary]
    assert cli("generate", "--checkpoint", toy.path, *flags)[0] == 2
