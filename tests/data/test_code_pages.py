"""Old code pages, nearly all of which decode as Windows-1252."""

import re

import pytest

import xlm
from tests.support import read_rows, write

CZECH = "Učitel vidí nějaké děti."
OTHERS = [
    ("cs", "cp1250", CZECH),
    ("cs", "iso8859-2", "Muž jede přes řeku a ukazuje na ni dětem."),
    ("pl", "cp1250", "Nauczyciel widzi dzieci, które idą do szkoły."),
    ("hu", "cp1250", "A tanár először látja a gyerekeket."),
    ("hr", "cp1250", "Učitelj vidi djecu koja idu u školu."),
    ("ro", "cp1250", "Profesorul vede nişte copii în piaţă."),
    ("tr", "cp1254", "Çocuk dışarıda bekliyor."),
    ("lt", "cp1257", "Mokytojas mato vaikus, kurie eina iš mokyklos."),
    ("vi", "cp1258", "Tôi đi mua cơm cho em."),
    ("fr", "mac_roman", "Le café est fermé pendant la nuit."),
    ("de", "mac_roman", "Die Männer hören die Musik."),
    ("es", "cp850", "El niño come en el jardín de la estación."),
]
WESTERN = [
    ("es", "¿Dónde está el niño? ¡En el 2º jardín!"),
    ("pt", "As lições não são fáceis, avô."),
    ("fr", "L’élève a reçu « un cœur » à Noël… déjà."),
    ("it", "Così è la città, però lunedì è più bella."),
    ("da", "Børnene på øen spiser æbler."),
    ("is", "Það er góður dagur á Íslandi í þessum bæ."),
    ("et", "Õpetaja sööb täna üksi šokolaadi."),
    ("aym", "Jichhürux ñanakax sarañäni."),
]


@pytest.mark.parametrize(("language", "encoding", "text"), OTHERS)
@pytest.mark.parametrize("is_named", [True, False])
def test_another_code_page_is_asked_about(language, encoding, text, is_named):
    path = write("a.txt", f"{text}\n".encode(encoding))
    spec = f"{language}={path}" if is_named else path
    with pytest.raises(xlm.DataError, match="--encoding"):
        read_rows(spec)
    assert read_rows(spec, encoding=encoding) == [(text,)]


@pytest.mark.parametrize(("language", "text"), WESTERN)
def test_western_text_reads_as_written(language, text):
    path = write("a.txt", f"{text}\n".encode("cp1252"))
    assert read_rows(f"{language}={path}") == read_rows(path) == [(text,)]


def test_the_question_shows_the_languages_own_code_page_and_both_ways_on_work():
    path = write("train.cs", f"{CZECH}\n".encode("cp1250"))
    with pytest.raises(xlm.DataError, match=re.escape("--encoding cp1250 gives 'nějaké děti.'")):
        read_rows(f"cs={path}")
    assert read_rows(f"cs={path}", encoding="cp1252") == [("Uèitel vidí nìjaké dìti.",)]


def test_a_named_language_decides_where_the_letters_could_be_western():
    table = write("a.tsv", "The teacher sees.\tUčitel vidí.\n".encode("cp1250"))
    with pytest.raises(xlm.DataError, match="cp1250"):
        read_rows(f"en,cs={table}")


def test_each_aligned_file_is_judged_by_its_own_language():
    spanish = write("a.es", "El maestro ve a unos niños.\n".encode("cp1252"))
    assert read_rows(spanish, write("a.cs", CZECH)) == [("El maestro ve a unos niños.", CZECH)]


def test_the_question_offers_the_code_page_that_reads_the_file():
    lines = [f"Żółta łódź płynie {number} razy przez rzekę, śpiewając.\n" for number in range(30)]
    write("polish.txt", "".join(lines).encode("iso8859-2"))
    with pytest.raises(xlm.DataError, match=r"--encoding iso8859-2 '[^']*śpiewając"):
        read_rows("pl=polish.txt")
    write("russian.txt", "Учитель видит детей в школе.\n".encode("cp1251") * 30)
    with pytest.raises(xlm.DataError, match="cp1251 Cyrillic"):
        read_rows("ru=russian.txt")
