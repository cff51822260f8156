import csv
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import xlm
from tests.support import read_rows, write
from xlm.mine import margin


def test_blocks_give_the_margins_of_the_whole_matrix(monkeypatch):
    first, second = F.normalize(torch.rand(90, 8, generator=torch.manual_seed(0))).split([50, 40])
    cosines = first @ second.T
    near = cosines.topk(4, 1).values.mean(1)[:, None] + cosines.topk(4, 0).values.mean(0)
    whole = margin.best_pairs(first, second, 4, torch.device("cpu"))
    monkeypatch.setattr(margin, "_BLOCK", 3)
    margins, rows, columns = zip(
        *margin.best_pairs(first, second, 4, torch.device("cpu")), strict=True
    )
    assert list(zip(rows, columns, strict=True)) == [pair[1:] for pair in whole]
    assert margins == pytest.approx((2 * cosines / near)[rows, columns].tolist())
    assert list(margins) == sorted(margins, reverse=True)
    assert len({*rows}) == len({*columns}) == len(rows) > 20


@pytest.mark.parametrize("names", ["en,de", "a,b"])
def test_pairs_are_found_and_read_back_as_training_data(encoder, pairs, cli, names):
    shared = [en for en, _ in pairs[:20]]
    shared += ['"Run," we say; "now."', '=SUM(1) "x"', "- 5 kittens?", '"Unclosed', "a\ttab"]
    first = write("first.txt", "\n".join([*shared, "", *shared, *(en for en, _ in pairs[20:60])]))
    second = write("second.txt", "\n".join([*(de for _, de in pairs[60:90]), *shared[::-1]]))
    data = [f"{name}={path}" for name, path in zip(names.split(","), (first, second), strict=True)]
    flags = "mine", encoder.path, "--data", *data, "--threshold", 0, "--output"
    status, _, log = cli(*flags, "pairs.tsv")
    assert status == 0 and "one text on both sides" in log
    for spec in (f"{names}=pairs.tsv", "pairs.tsv"):
        rows = read_rows(spec)
        assert {(text.replace("\t", " "),) * 2 for text in shared} <= {*rows}
    header, *cells = csv.reader(Path("pairs.tsv").read_text().splitlines(), delimiter="\t")
    assert header == [*names.split(","), "margin"] and len(cells) == len(rows)
    assert not any(cell[0] in "=+-@" for row in cells for cell in row)
    assert "would replace the input" in cli(*flags, second)[2]
    assert json.loads(cli("check", f"{names}=pairs.tsv", "--json")[1])


def test_the_threshold_keeps_the_best(encoder, pairs):
    first, second = [en for en, _ in pairs[:40]], [en for en, _ in pairs[30:70]]
    every = encoder.mine(first, second, threshold=0)
    assert encoder.mine(first, second, threshold=every[4].margin) == every[:5]
    assert all(pair.source == pair.target for pair in every[:5])
    assert encoder.mine(["A dog."], ["Ein Hund."], threshold=0)[0].target == "Ein Hund."
    with pytest.raises(xlm.DataError, match="one is blank"):
        encoder.mine(first, [" "])


def test_what_cannot_be_mined_is_named(encoder, cli, corpus):
    data = "en=" + write("a.txt", "A dog.\n"), "de=" + write("b.txt", "Ein Hund.\n")
    for flags, fault in (
        (["a.txt", "b.txt"], "two texts with their languages"),
        ([corpus], "two texts with their languages"),
        ([*data, "--threshold", 9, "--output", "a.tsv"], "Lower --threshold"),
        ([*data, "--output", "a.csv"], "name it .tsv"),
    ):
        status, _, error = cli("mine", encoder.path, "--data", *flags)
        assert status == 2 and fault in error
    assert not Path("a.tsv").exists()
