import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from nltk.translate import Alignment, alignment_error_rate

import xlm
from tests.support import write
from xlm.align.gold import Gold
from xlm.align.hmm import jump_probabilities, posteriors

SOURCE, TARGET = "so old woman sleeps here", "so here sleeps old woman"
LINKS = [(0, 0), (1, 3), (2, 4), (3, 2), (4, 1)]
WRITTEN = "0-0 1-3 2-4 3-2 4-1"


def test_words_are_linked_wherever_they_stand(encoder):
    assert encoder.align(SOURCE, TARGET) == LINKS
    assert encoder.align([SOURCE, "", "a"], [TARGET, "b", ""], batch_size=1) == [LINKS, [], []]
    long = " ".join(["here"] * 200 + ["woman"])
    twice = "old woman old woman"
    assert encoder.align(twice, twice, layer=0) == [(n, n) for n in range(4)]
    assert {(0, 0), (0, 2)} <= {*encoder.align(twice, twice, layer=0, method="softmax")}
    assert encoder.align("woman", "woman") == [(0, 0)]
    assert (200, 1) in encoder.align(long, "here woman")
    with pytest.raises(xlm.DataError, match="2 source"):
        encoder.align(["a", "b"], ["c"])
    with pytest.raises(xlm.OptionError, match="layers 0"):
        encoder.align("a", "b", layer=9)


def test_posteriors_are_the_sums_over_all_alignments():
    odds, jumps = np.random.default_rng(0).exponential(size=(4, 3)), jump_probabilities(3)
    expected = np.zeros((4, 4))
    for path in itertools.product(range(-1, 3), repeat=4):  # -1 is no link
        linked = [(word, j) for word, j in enumerate(path) if j >= 0]
        steps = itertools.pairwise([(0, -1), *linked])
        expected[range(4), path] += np.prod(
            [jumps[i + 1, j] * odds[w, j] for (_, i), (w, j) in steps]
        )
    np.testing.assert_allclose(posteriors(odds), expected[:, :3] / expected[0].sum())


@pytest.mark.parametrize("form", ["files", "bars", "table"])
def test_each_line_has_a_line_of_links(encoder, cli, form):
    rows = [(SOURCE, TARGET), ("", ""), (SOURCE, ""), (SOURCE, TARGET), ("", "")]
    files = [write(f"a.{n}", "".join(f"{row[n]}\n" for row in rows)) for n in (0, 1)]
    data = {
        "files": ",".join(files),
        "bars": write("a.txt", "".join(f"{a} ||| {b}\n" for a, b in rows)),
        "table": write("a.tsv", "".join(f"{a}\t{b}\n" for a, b in [("en", "de"), *rows])),
    }[form]
    assert (
        cli("align", encoder.path, "--data", f"en,de={data}")[1] == f"{WRITTEN}\n\n\n{WRITTEN}\n\n"
    )


@pytest.mark.parametrize("gold", ["0-0 1-3 2p4 3-3 4?0", "1-1 2-4 3p5 4-4 5?1"])
def test_aer_counts_sure_and_possible_links_from_either_base(encoder, cli, gold):
    data, path = "en,de=" + write("a.txt", f"{SOURCE} ||| {TARGET}\n"), write("gold", gold)
    flags = "align", encoder.path, "--data", data, "--gold", path
    scores = json.loads(cli(*flags, "--json", "--output", "links")[1])
    sure = Alignment([(0, 0), (1, 3), (3, 3)])
    aer = alignment_error_rate(sure, Alignment(LINKS), Alignment([*sure, (2, 4), (4, 0)]))
    expected = {"aer": aer, "precision": 3 / 5, "recall": 2 / 3, "aer_diagonal": 1 - 4 / 8}
    assert scores == pytest.approx({f"align/en-de/{name}": x for name, x in expected.items()})
    assert Path("links").read_text() == f"{WRITTEN}\n"
    assert "AER 37.5%" in cli(*flags)[1]
    with pytest.raises(xlm.OptionError, match="gold"):
        encoder.align(SOURCE, TARGET, gold=path)
    for name in (path, "a.txt"):
        assert "would replace the input" in cli(*flags, "--output", name)[2]


@pytest.mark.parametrize(
    ("gold", "fault"),
    [
        ("1-1\n1-1", "from 0 or from 1"),
        ("0-0\n3-1 0-0", "line 2 links 3-1, in a pair of 3 and 2 words"),
        ("0-0\n0:1", "line 2: '0:1' is no link"),
        ("0-0", "has 1 lines, but there are 2 pairs"),
        ("0p0\n\n", "no sure link"),
    ],
)
def test_faults_in_gold_are_named(gold, fault):
    with pytest.raises(xlm.DataError, match=fault):
        Gold(Path(write("gold", gold)), [(3, 2)] * 2, None)


def test_a_stated_base_settles_it():
    path = Path(write("gold", "1-1"))
    assert [Gold(path, [(3, 2)], base).scores([[(0, 0)]])["aer"] for base in (0, 1)] == [1, 0]


def test_a_dropped_row_or_plain_text_is_refused(encoder, cli):
    rows = f"{SOURCE}\t{TARGET}\n" * 30
    status, _, error = cli(
        "align", encoder.path, "--data", "en,de=" + write("a.tsv", f"{rows}NULL\tx\n{rows}")
    )
    assert status == 2 and "line 31" in error
    assert (
        "pairs of two languages" in cli("align", encoder.path, "--data", write("b.txt", SOURCE))[2]
    )


def test_quotes_that_could_be_words_are_not_guessed(encoder, cli):
    flags = "align", encoder.path, "--data"
    assert (
        "line 2: a quotation mark"
        in cli(*flags, "en,de=" + write("a.tsv", 'a b\tc d\n"\t"\ne f\tg\n'))[2]
    )
    table = write("a.csv", 'en,de\n"old\n\nwoman",old woman\nhere,here\n')
    assert cli(*flags, f"en,de={table}")[1] == "0-0 1-1\n0-0\n"


def test_the_report_draws_a_pairs_links(models, cli):
    assert cli("report", models["translation"].path.parent, "--output", "a.html")[0] == 0
    section = (
        Path("a.html").read_text().partition("<h2>Word alignment</h2>")[2].partition("<h2>")[0]
    )
    assert section.count("<svg") == 1 and section.count("<text") > 10
