"""`xlm clean`."""

import json
from pathlib import Path

import pytest

from tests.support import read_rows, snapshot, write

GOOD = [(f"We saw {n} goats today.", f"Сегодня мы видели {n} коз.") for n in range(20)]
GOOD += [('=1+1 is "two".', 'Microsoft Excel: "это два".'), (GOOD[0][0], "Мы видели ноль коз.")]
BAD = {
    "duplicate": GOOD[3],
    "copy": ("Thank you.", "thank you"),
    "blank_side": ("Nothing here.", ""),
    "unequal": ("Yes.", "Да, и это очень длинное предложение, которое сюда не относится."),
    "damaged": ("The caf\u00c3\u00a9 is open.", "Кафе уже открыто."),
    "wrong_script": ("Good morning to you.", "Guten Morgen euch."),
    "excluded": ("THE TEST sentence", "Проверочная фраза."),
}


def dropped():
    return list(map(json.loads, Path("out/dropped.jsonl").read_text("utf-8").splitlines()))


def test_each_kind_of_bad_row_is_dropped_with_its_reason_and_nothing_else(cli):
    write("a.tsv", "".join(f"{en}\t{ru}\n" for en, ru in [*GOOD, *BAD.values()]))
    test = write("test.en", "The test sentence.\n")
    status, counts, notes = cli(
        "clean", "en,ru=a.tsv", "--output", "out", "--exclude", test, "--json"
    )
    assert status == 0 and "--train en,ru=out/clean.en,out/clean.ru" in notes
    assert read_rows("out/clean.en", "out/clean.ru") == GOOD
    assert json.loads(counts) == {f"clean/en-ru/{r}": 1 for r in BAD} | {"clean/en-ru/kept": 22}
    assert dropped() == [
        {"reason": reason, "file": "a.tsv", "line": line, "texts": {"en": en, "ru": ru}}
        for line, (reason, (en, ru)) in enumerate(BAD.items(), start=23)
    ]


def test_plain_text_keeps_long_lines_whole_and_japanese_keeps_its_scripts(cli):
    long = " ".join(f"word{n}" for n in range(3000))
    japanese = ["私は毎日学校で日本語を勉強します。" + "。" * n for n in range(9)] + ["コーヒー"]
    specs = write("a.txt", f"One.\n{long}\nOne.\n"), "ja=" + write("b.txt", "\n".join(japanese))
    assert "und: kept 2 of 3\n  duplicate: 1" in cli("clean", *specs, "--output", "out")[1]
    assert Path("out/clean-1.txt").read_text() == f"One.\n{long}\n"
    assert Path("out/clean-2.ja").read_text("utf-8").split() == japanese


@pytest.mark.parametrize("output", [".", "a.en", "out"])
def test_it_replaces_nothing_and_a_failure_leaves_no_file(cli, output):
    specs = write("a.en", "One.\nTwo.\n"), write("a.de", "Eins.\n")
    before = snapshot(".")
    status, _, message = cli("clean", *specs, "--output", output)
    assert status == 2 and ("same number" if output == "out" else "not an empty folder") in message
    assert snapshot(".") == before


def test_a_line_past_the_limit_is_refused(cli):
    status, _, message = cli("clean", write("a.txt", "One.\n" + "word " * 250_000), "--output", "o")
    assert status == 2 and "a.txt, line 2: over 1,000,000 characters" in message


def test_a_folders_test_set_is_not_mixed_into_the_training_text(cli):
    write("corpus/train.en", "One.\nTwo.\n")
    write("corpus/test.en", "Three.\n")
    assert cli("clean", "corpus", "--output", "out")[0] == 0
    assert Path("out/clean.en").read_text() == "One.\nTwo.\n"
