import csv
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import xlm
from tests.support import read_rows, write
from xlm.mine.margin import best_pairs

# Lines that a spreadsheet, or a reader of tables, could take for more than text.
AWKWARD = ['"Run," we say; "now."', '=SUM(1) "x"', "- 5 kittens?", '"Unclosed', "a\ttab"]


def test_blocks_give_the_margins_of_the_whole_matrix():
    vectors = torch.rand(90, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sources, targets = F.normalize(vectors).split([50, 40])
    cosines = sources @ targets.T
    source_means = cosines.topk(4, dim=1).values.mean(1)
    target_means = cosines.topk(4, dim=0).values.mean(0)
    expected = 2 * cosines / (source_means[:, None] + target_means)

    cpu = torch.device("cpu")
    margins, rows, columns = zip(*best_pairs(sources, targets, 4, cpu, block_lines=3), strict=True)
    _, whole_rows, whole_columns = zip(*best_pairs(sources, targets, 4, cpu), strict=True)
    assert rows == whole_rows and columns == whole_columns
    # Mining computes in float32, which rounds each of a few steps by up to 6e-8.
    assert margins == pytest.approx(expected[rows, columns].tolist(), rel=1e-5)
    assert list(margins) == sorted(margins, reverse=True)
    assert len(set(rows)) == len(set(columns)) == len(rows) > 20


@pytest.mark.parametrize(("first", "second"), [("en", "de"), ("a", "b")])
def test_pairs_are_found_and_read_back_as_training_data(encoder, pairs, cli, first, second):
    english, german = zip(*pairs, strict=True)
    shared = [*english[:20], *AWKWARD]
    write("first.txt", "\n".join([*shared, "", *shared, *english[20:60]]))
    write("second.txt", "\n".join([*german[60:90], *reversed(shared)]))
    data = [f"{first}=first.txt", f"{second}=second.txt"]
    command = ["mine", encoder.path, "--data", *data, "--threshold", 0]

    status, _, log = cli(*command, "--output", "pairs.tsv")
    assert status == 0 and "one text on both sides" in log

    named = f"{first},{second}=pairs.tsv"
    for spec in (named, "pairs.tsv"):
        rows = read_rows(spec)
        for line in shared:
            text = line.replace("\t", " ")
            assert (text, text) in rows
    _, report, _ = cli("check", named, "--json")
    assert json.loads(report)

    header, *table = csv.reader(Path("pairs.tsv").read_text().splitlines(), delimiter="\t")
    assert header == [first, second, "margin"] and len(table) == len(rows)
    for cells in table:
        assert not any(cell[0] in "=+-@" for cell in cells)


def test_the_threshold_keeps_the_best(encoder, pairs):
    english = [en for en, _ in pairs]
    sources = english[:40]
    targets = english[30:70]
    candidates = encoder.mine(sources, targets, threshold=0)
    assert encoder.mine(sources, targets, threshold=candidates[4].margin) == candidates[:5]
    assert all(pair.source == pair.target for pair in candidates[:5])


def test_one_line_a_side_is_enough_but_none_is_not(encoder):
    (pair,) = encoder.mine(["A dog."], ["Ein Hund."], threshold=0)
    assert pair.target == "Ein Hund."
    with pytest.raises(xlm.DataError, match="one is blank"):
        encoder.mine(["A dog."], [" "])


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ("a.txt b.txt", "two texts with their languages"),
        ("en=a.txt en=b.txt", "two texts with their languages"),
        ("en,de=a.txt,b.txt", "two texts with their languages"),
        ("en=a.txt de=b.txt --threshold 9 --output a.tsv", "Lower --threshold"),
        ("en=a.txt de=b.txt --output a.csv", "name it .tsv"),
        ("en=a.txt de=b.txt --output b.txt", "would replace the input"),
    ],
)
def test_what_cannot_be_mined_is_named(encoder, cli, flags, fault):
    write("a.txt", "A dog.\n")
    write("b.txt", "Ein Hund.\n")
    status, _, error = cli("mine", encoder.path, "--data", *flags.split())
    assert status == 2 and fault in error
    assert not Path("a.tsv").exists()
