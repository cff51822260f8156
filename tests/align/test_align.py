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

SOURCE = "so old woman sleeps here"
TARGET = "so here sleeps old woman"
LINKS = [(0, 0), (1, 3), (2, 4), (3, 2), (4, 1)]
WRITTEN = "0-0 1-3 2-4 3-2 4-1"


def test_words_are_linked_wherever_they_stand(encoder):
    assert encoder.align(SOURCE, TARGET) == LINKS
    assert encoder.align("woman", "woman") == [(0, 0)]


def test_a_pair_with_a_blank_side_has_no_links(encoder):
    assert encoder.align([SOURCE, "", "a"], [TARGET, "b", ""], batch_size=1) == [LINKS, [], []]


def test_only_the_hmm_tells_repeated_words_apart(encoder):
    twice = "old woman old woman"
    assert encoder.align(twice, twice, layer=0) == [(0, 0), (1, 1), (2, 2), (3, 3)]
    links = encoder.align(twice, twice, layer=0, method="softmax")
    assert (0, 0) in links and (0, 2) in links


def test_words_beyond_the_context_are_linked(encoder):
    assert (200, 1) in encoder.align("here " * 200 + "woman", "here woman")


def test_a_wrong_call_is_named(encoder):
    with pytest.raises(xlm.DataError, match="2 source"):
        encoder.align(["a", "b"], ["c"])
    with pytest.raises(xlm.OptionError, match="layers 0"):
        encoder.align("a", "b", layer=9)
    with pytest.raises(xlm.OptionError, match="gold"):
        encoder.align(SOURCE, TARGET, gold="gold")


def test_posteriors_are_the_sums_over_all_alignments():
    words = 4
    positions = 3
    odds = np.random.default_rng(0).exponential(size=(words, positions))
    jumps = jump_probabilities(positions)

    expected = np.zeros((words, positions))
    total = 0
    for alignment in itertools.product([None, *range(positions)], repeat=words):
        links = [(word, j) for word, j in enumerate(alignment) if j is not None]
        weight = 1
        state = 0
        for word, j in links:
            weight *= jumps[state, j] * odds[word, j]
            state = j + 1
        total += weight
        for link in links:
            expected[link] += weight
    np.testing.assert_allclose(posteriors(odds), expected / total)


@pytest.mark.parametrize("form", ["files", "bars", "table"])
def test_each_line_has_a_line_of_links(encoder, cli, form):
    rows = [(SOURCE, TARGET), ("", ""), (SOURCE, ""), (SOURCE, TARGET), ("", "")]
    if form == "files":
        sources = write("a.0", "".join(f"{source}\n" for source, _ in rows))
        targets = write("a.1", "".join(f"{target}\n" for _, target in rows))
        data = f"{sources},{targets}"
    elif form == "bars":
        data = write("a.txt", "".join(f"{source} ||| {target}\n" for source, target in rows))
    else:
        lines = [f"{source}\t{target}\n" for source, target in rows]
        data = write("a.tsv", "en\tde\n" + "".join(lines))
    _, output, _ = cli("align", encoder.path, "--data", f"en,de={data}")
    assert output == f"{WRITTEN}\n\n\n{WRITTEN}\n\n"


@pytest.mark.parametrize(
    "gold",
    [
        "0-0 1-3 2p4 3-3 4?0",
        "1-1 2-4 3p5 4-4 5?1",
        "1-1-S 2s4 3-5/P 4-4:0.9 5P1",
        "1 1 1 S\n1 2 4 S\n1 3 5 P\n1 4 4 S\n1 5 1 P\n1 0 2 S\n1 3 0 P\n",
        "0101\t1\t1\n0101\t2\t4\t0.7\n\n0101\t3\t5\tp\t.5\n0101\t4\t4\tS\t1\n0101\t5\t1\tP",
        "0,0,0,S\n0,1,3,S\n0,2,4,P\n0,3,3,S\n0,4,0,P",
    ],
)
def test_aer_counts_sure_and_possible_links_however_they_are_written(encoder, cli, gold):
    data = "en,de=" + write("a.txt", f"{SOURCE} ||| {TARGET}\n")
    command = ["align", encoder.path, "--data", data, "--gold", write("gold", gold)]
    sure = Alignment([(0, 0), (1, 3), (3, 3)])
    possible = Alignment([*sure, (2, 4), (4, 0)])
    expected = {
        "align/en-de/aer": alignment_error_rate(sure, Alignment(LINKS), possible),
        "align/en-de/precision": 3 / 5,
        "align/en-de/recall": 2 / 3,
        "align/en-de/aer_diagonal": 1 - 4 / 8,
    }

    _, output, _ = cli(*command, "--json", "--output", "links")
    assert json.loads(output) == pytest.approx(expected)
    assert Path("links").read_text() == f"{WRITTEN}\n"

    _, output, _ = cli(*command)
    assert output.startswith("align/en-de  AER 37.5% (the diagonal: 50.0%)")


@pytest.mark.parametrize("output", ["a.txt", "gold"])
def test_the_links_replace_no_input(encoder, cli, output):
    data = "en,de=" + write("a.txt", f"{SOURCE} ||| {TARGET}\n")
    gold = write("gold", "0-0")
    _, _, error = cli("align", encoder.path, "--data", data, "--gold", gold, "--output", output)
    assert "would replace the input" in error


@pytest.mark.parametrize(
    ("gold", "fault"),
    [
        ("1-1\n1-1", "from 0 or from 1"),
        ("0-0\n3-1 0-0", "line 2 links 3-1, in a pair of 3 and 2 words"),
        ("0-0\n0:1", "line 2: '0:1' is no link"),
        ("0-0", "has 1 lines, but there are 2 pairs"),
        ("0p0\n\n", "no sure link"),
        ("1 1 1 S\n2 4 1 S", "line 2 links 4-1, in a pair of 3 and 2 words"),
        ("1 1 1 S\n2 0 3 S", "line 2 links 0-3"),
        ("1 1 1 S\n3 1 1 S", "from 1 to 3, but there are 2"),
        ("1 1 1 S\n2 1 1 X", "line 2: '2 1 1 X' is no link"),
    ],
)
def test_faults_in_gold_are_named(gold, fault):
    with pytest.raises(xlm.DataError, match=fault):
        Gold(Path(write("gold", gold)), sizes=[(3, 2), (3, 2)], base=None)


def test_a_pair_may_lack_a_line_of_links_but_not_most_pairs():
    path = Path(write("gold", "3 1 1 S\n1 3 2 S\n"))
    gold = Gold(path, sizes=[(3, 2)] * 3, base=None)
    assert gold.scores([[(2, 1)], [], [(0, 0)]])["aer"] == 0
    with pytest.raises(xlm.DataError, match="no line for 8 of the 10 pairs"):
        Gold(path, sizes=[(3, 2)] * 10, base=None)


@pytest.mark.parametrize("side", ["here " * 1001, "here" * 2501], ids=["words", "characters"])
def test_a_pair_over_the_limit_is_refused_before_any_work(encoder, cli, side):
    data = "en,de=" + write("a.tsv", f"{SOURCE}\t{TARGET}\n{SOURCE}\t{side}\n")
    status, _, error = cli("align", "no-model-is-opened", "--data", data)
    assert status == 2 and "pair 2 has" in error and "1,000 words" in error
    with pytest.raises(xlm.DataError, match="1,000 words"):
        encoder.align(side, TARGET)


def test_a_blank_line_above_the_header_is_no_pair(encoder, cli):
    table = write("a.tsv", f"Stories\n\nen\tde\n{SOURCE}\t{TARGET}\n")
    _, output, _ = cli("align", encoder.path, "--data", f"en,de={table}")
    assert output == f"{WRITTEN}\n"


@pytest.mark.parametrize(("base", "aer"), [(0, 1), (1, 0)])
def test_a_stated_base_settles_it(base, aer):
    gold = Gold(Path(write("gold", "1-1")), sizes=[(3, 2)], base=base)
    assert gold.scores([[(0, 0)]])["aer"] == aer


def test_a_row_that_training_would_drop_is_refused(encoder, cli):
    rows = f"{SOURCE}\t{TARGET}\n" * 30
    table = write("a.tsv", f"{rows}NULL\tx\n{rows}")
    status, _, error = cli("align", encoder.path, "--data", f"en,de={table}")
    assert status == 2 and "line 31" in error


def test_plain_text_is_refused(encoder, cli):
    _, _, error = cli("align", encoder.path, "--data", write("a.txt", SOURCE))
    assert "pairs of two languages" in error


def test_quotes_that_could_be_words_are_not_guessed(encoder, cli):
    table = write("a.tsv", 'a b\tc d\n"\t"\ne f\tg\n')
    _, _, error = cli("align", encoder.path, "--data", f"en,de={table}")
    assert "line 2: a quotation mark" in error


def test_a_blank_line_within_a_cell_is_no_pair(encoder, cli):
    table = write("a.csv", 'en,de\n"old\n\nwoman",old woman\nhere,here\n')
    _, output, _ = cli("align", encoder.path, "--data", f"en,de={table}")
    assert output == "0-0 1-1\n0-0\n"
