import json
import random
from pathlib import Path

import pytest

from tests.support import write
from xlm.check.base import Rows
from xlm.check.slow import Duplicates
from xlm.sample import sample_pairs

PAIRS = sample_pairs(("en", "de"), 1500, seed=3)


@pytest.fixture
def check(cli):
    return lambda *arguments: json.loads(cli("check", *arguments, "--json")[1])


def aligned(english, german):
    return [write(f"t.{n}", "\n".join(lines)) for n, lines in (("en", english), ("de", german))]


def test_sizes_lengths_and_duplicates(check, cli):
    report = check(write("a.txt", "one\n\none two\none two three\none\n" + "w " * 3000))
    assert [report[f"check/und/{n}"] for n in ("lines", "words", "characters")] == [5, 3007, 6025]
    lengths = [report[f"check/und/words_per_line_{n}"] for n in ("shortest", "median", "longest")]
    assert lengths == [1, 2, 3000]
    assert report["check/und/duplicates_at"] == ["a.txt:5"]
    assert report["check/und/long_lines_at"] == ["a.txt:6"]
    assert "1 line(s) that repeat an earlier one: a.txt, line 5" in cli("check", "a.txt")[1]


def test_duplicates_are_estimated_in_bounded_memory():
    duplicates = Duplicates(capacity=2000)
    for start in range(0, 40_000, 5000):
        lines = range(start, start + 5000)
        texts = [f"line {n % 30_000}" for n in lines]
        duplicates.add(Rows(file=0, lines=lines, sides=[texts], ends=[True] * len(lines)))
    (problem,) = duplicates.problems()
    assert "estimated from a sample" in problem.description
    # The sample holds some 600 of the repeats, so its standard error is about 4%.
    assert problem.count == pytest.approx(10_000, rel=0.15)


def test_overlap_with_validation(check):
    report = check("en=" + write("a.txt", "a\nb\nc\nb\n"), "--valid", write("b.txt", "x\nb\n"))
    assert report["valid/check/en/overlap"] == 1
    assert report["valid/check/en/overlap_at"] == ["b.txt:2"]


def test_blank_identical_and_unequal_sides(check):
    rows = [*PAIRS[:50], ("Same.", "Same."), ("Alone.", ""), ("Hi.", "Sehr lang. " * 9)]
    report = check("en,de=" + write("a.tsv", "".join(f"{a}\t{b}\n" for a, b in rows)))
    places = [report[f"check/en-de/{n}_sides_at"] for n in ("identical", "blank", "unequal")]
    assert places == [["a.tsv:51"], ["a.tsv:52"], ["a.tsv:53"]]
    assert report["check/en-de/pairs"] == 52


@pytest.mark.parametrize(("line", "lost"), [(1, 1), (700, 1), (1000, 3), (400, 40)])
@pytest.mark.parametrize("block", [3000, 1 << 18])
def test_a_slipped_alignment_is_found_where_it_begins(check, monkeypatch, line, lost, block):
    monkeypatch.setattr("xlm.data.blocks.BLOCK_CHARACTERS", block)
    english, german = map(list, zip(*PAIRS, strict=True))
    assert check(*aligned(english, german))["check/en-de/slipped_alignment"] == 0
    del german[line - 1 : line - 1 + lost]
    key = "slipped_alignment" if lost < 6 else "unrelated_sides"
    (place,) = check(*aligned(english[:-lost], german))[f"check/en-de/{key}_at"]
    assert int(place.removeprefix("t.en:")) == pytest.approx(line, abs=10 if lost < 6 else 60)


def test_a_corpus_sorted_by_length_has_not_slipped(check):
    rows = sorted(PAIRS * 10, key=lambda pair: (len(pair[0]), random.Random(pair[1]).random()))
    report = check(*aligned(*zip(*rows, strict=True)))
    assert report["check/en-de/slipped_alignment"] == report["check/en-de/unrelated_sides"] == 0


def test_dictionary_entries_vary_in_length_and_have_not_slipped(check):
    rng = random.Random(0)
    lengths = [rng.choice((1, 2, 4, 8, 20)) for _ in range(3000)]
    first = ["word " * length for length in lengths]
    second = ["Wort " * (rng.choice((1, 20)) if rng.random() < 0.15 else n) for n in lengths]
    report = check(*aligned(first, second))
    assert report["check/en-de/unequal_sides"] > 150
    assert report["check/en-de/slipped_alignment"] == report["check/en-de/unrelated_sides"] == 0
    slipped = aligned(first[:-40], second[:1000] + second[1040:])
    (place,) = check(*slipped)["check/en-de/unrelated_sides_at"]
    assert int(place.removeprefix("t.en:")) == pytest.approx(1000, abs=60)


def test_unequal_files_are_still_reported_on(cli):
    english, german = map(list, zip(*PAIRS, strict=True))
    status, out, err = cli("check", *aligned(english, german[:900] + german[901:]))
    assert status == 2
    assert "out of step: t.en, line 90" in out
    assert "t.en has 1,500 and t.de has 1,499" in err


def test_scripts(check):
    report = check("ru=" + write("a.txt", "привет мир\n" * 11 + "дa 1 ！\n"))
    assert report["check/ru/script_Cyrillic"] == pytest.approx(100 / 101)
    assert report["check/ru/stray_latin_at"] == ["a.txt:12"]


def test_encoding_damage(check):
    sound = ["NÃO à São Paulo, Âge, «IRMÃ» — “naïve”", "é\xa0» ÅÄÖ", "Привет 中文 नेपाली"]
    texts = ("Café", "it’s", "Привет", "中文字", "může")
    garbled = [text.encode().decode("cp1252", "ignore") for text in texts]
    report = check(write("a.txt", "\n".join([*sound, *garbled, "Caf\ufffd", "bell\x07"])))
    assert report["check/und/misdecoded_at"] == [f"a.txt:{n}" for n in range(4, 9)]
    assert report["check/und/lost_characters_at"] == ["a.txt:9"]
    assert report["check/und/control_characters_at"] == ["a.txt:10"]


def test_a_clean_corpus_is_called_clean(cli):
    status, out, _ = cli("check", write("a.tsv", "Good day.\tGuten Tag.\n"))
    assert (status, out.count("!")) == (0, 0)
    assert "Found no" in out


def test_train_prints_the_quick_checks_also_from_the_cache(train, caplog):
    rows = "".join(f"{a}\t{b}\n" for a, b in [*PAIRS[:50], ("CafÃ©", "CafÃ©")])
    for name in ("a.tsv", "moved.tsv"):
        caplog.clear()
        train(train=write(name, rows))
        assert (
            f"src-tgt: 1 pair(s) with identical sides: {Path.cwd() / name}, line 51" in caplog.text
        )
        assert "once read in another encoding" in caplog.text


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("<p>Line {}.</p>", "markup"),
        ("It&apos;s line {}.", "markup"),
        ("Der Leh@@ rer {}.", "subwords"),
        ("Word{} B-PER", "annotations"),
        ("nan", "one_value"),
    ],
)
def test_markup_and_a_value_that_fills_a_side_are_reported(check, line, key):
    english, german = map(list, zip(*PAIRS[:100], strict=True))
    assert f"check/de/{key}" not in check(*aligned(english, german))
    german[::4] = [line.format(n) for n in range(25)]
    assert check(*aligned(english, german))[f"check/de/{key}"] == 25
