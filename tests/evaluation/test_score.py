import json

import pytest
import torch

import xlm
from tests.huggingface.published import TEXT, open_folder
from tests.support import TASKS, jsonl, write
from xlm.config import GenerateOptions


@pytest.mark.parametrize("name", TASKS)
def test_a_line_scores_its_tasks_loss_in_any_batch(models, pairs, cli, name):
    lines = ["\t".join(pair) if name == "translation" else pair[0] for pair in pairs[:40]]
    lines.append(lines[0] + " and on" * 30)
    task = models[name].tasks[name]
    losses = [
        [task.losses(b)[b.name] for b in task.scoring_batches(line, GenerateOptions())]
        for line in lines
    ]
    flags = "score", models[name].path, "--input", write("a.txt", "\n".join(["", *lines]))
    blank, *found = cli(*flags)[1].splitlines()
    assert blank == ""
    expected = [-sum(float(each.logged) for each in some) for some in losses]
    assert list(map(float, found)) == pytest.approx(expected, abs=1e-3)
    rows = map(json.loads, cli(*flags, "--format", "jsonl", "--batch-size", 1)[1].splitlines())
    assert [row["tokens"] for row in rows] == [None, *(sum(x.count for x in xs) for xs in losses)]


def test_a_line_that_cannot_be_scored_is_named_before_any_output(models, cli):
    path = write("a.txt", "A dog.\tEin Hund.\nA cat.\n")
    status, output, error = cli("score", models["translation"].path, "--input", path)
    assert (status, output) == (2, "") and "input line 2" in error
    assert (
        "would replace" in cli("score", models["causal"].path, "--input", path, "--output", path)[2]
    )


def test_minimal_pairs_are_decided_as_transformers_decides(published, cli):
    theirs, tokenizer = open_folder(published("gpt2"))

    def loss(text):
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text).input_ids]])
        return theirs(ids, labels=ids).loss * (ids.size(1) - 1)

    rows = [(text, " ".join(text.split()[::-1]), f"g{n % 2}") for n, text in enumerate(TEXT[:40])]
    hits = [float(loss(good) < loss(bad)) for good, bad, _ in rows]
    assert 0 < sum(hits) < 40
    expected = {"": sum(hits) / 40, "_g0": sum(hits[::2]) / 20, "_g1": sum(hits[1::2]) / 20}
    expected = {f"minimal_pairs/en/accuracy{name}": share for name, share in expected.items()}
    keys = "sentence_good", "sentence_bad", "linguistics_term"
    blimp = jsonl("a.jsonl", [dict(zip(keys, row, strict=True)) for row in rows])
    table = write(
        "a.tsv", "wrong_sen\tsen\tphenomenon\n" + "".join(f"{b}\t{a}\t{g}\n" for a, b, g in rows)
    )
    for path in (blimp, table):
        assert xlm.load(published("gpt2")).evaluate(f"en={path}", metrics="accuracy") == expected
    assert (
        f"accuracy {sum(hits) / 40:.1%}" in cli("evaluate", published("gpt2"), "--data", blimp)[1]
    )


def test_ties_count_as_wrong_and_other_data_is_scored_too(models):
    data = [
        f"en={jsonl('a.jsonl', [{'good': 'A dog.', 'bad': 'A dog.'}])}",
        write("a.de", "Ein Hund."),
    ]
    with pytest.warns(xlm.XLMWarning, match="score alike"):
        scores = models["masked"].evaluate(data)
    assert scores["minimal_pairs/en/accuracy"] == 0 and "masked/de/loss" in scores
    with pytest.raises(xlm.DataError, match="line 2: one of the two"):
        models["masked"].evaluate(jsonl("b.jsonl", [{"good": "a", "bad": b} for b in ("b", "")]))
