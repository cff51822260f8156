import json
import statistics

import pytest
import torch

import xlm
from tests.huggingface.published import TEXT, open_folder
from tests.support import TASKS, jsonl, write
from xlm.config import GenerateOptions


@pytest.mark.parametrize("name", TASKS)
def test_a_line_scores_its_tasks_loss_in_any_batch(models, pairs, cli, name):
    if name == "translation":
        lines = [f"{en}\t{de}" for en, de in pairs[:40]]
    else:
        lines = [en for en, _ in pairs[:40]]
    lines.append(lines[0] + " and on" * 30)  # longer than the context

    task = models[name].tasks[name]
    log_probabilities = []
    token_counts = []
    for line in lines:
        batches = task.scoring_batches(line, GenerateOptions())
        losses = [task.losses(batch)[batch.name] for batch in batches]
        log_probabilities.append(-sum(float(loss.logged) for loss in losses))
        token_counts.append(sum(loss.count for loss in losses))

    command = ["score", models[name].path, "--input", write("a.txt", "\n" + "\n".join(lines))]
    _, output, _ = cli(*command)
    blank, *rows = output.splitlines()
    assert blank == ""
    # The sums reach several hundred, where float32 has steps of 6e-5, and 4 decimals are printed.
    assert [float(row) for row in rows] == pytest.approx(log_probabilities, abs=1e-3)

    _, output, _ = cli(*command, "--format", "jsonl", "--batch-size", 1)
    assert [json.loads(row)["tokens"] for row in output.splitlines()] == [None, *token_counts]


def test_a_line_that_cannot_be_scored_is_named_before_any_output(models, cli):
    path = write("a.txt", "A dog.\tEin Hund.\nA cat.\n")
    status, output, error = cli("score", models["translation"].path, "--input", path)
    assert status == 2 and "input line 2" in error
    assert output == ""


def test_the_scores_do_not_replace_the_input(models, cli):
    path = write("a.txt", "A dog.\n")
    _, _, error = cli("score", models["causal"].path, "--input", path, "--output", path)
    assert "would replace the input" in error


def test_minimal_pairs_are_decided_as_transformers_decides(published, cli):
    reference, tokenizer = open_folder(published("gpt2"))

    def total_loss(text):
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text).input_ids]])
        return float(reference(ids, labels=ids).loss.detach()) * (ids.size(1) - 1)

    records = []
    table = "wrong_sen\tsen\tphenomenon\n"
    outcomes = []
    for index, good in enumerate(TEXT[:40]):
        bad = " ".join(reversed(good.split()))
        group = "odd" if index % 2 else "even"
        records.append({"sentence_good": good, "sentence_bad": bad, "linguistics_term": group})
        table += f"{bad}\t{good}\t{group}\n"
        outcomes.append(total_loss(good) < total_loss(bad))
    accuracy = statistics.fmean(outcomes)
    assert 0 < accuracy < 1
    expected = {
        "minimal_pairs/en/accuracy": accuracy,
        "minimal_pairs/en/accuracy_even": statistics.fmean(outcomes[::2]),
        "minimal_pairs/en/accuracy_odd": statistics.fmean(outcomes[1::2]),
    }

    model = xlm.load(published("gpt2"))
    for path in (jsonl("a.jsonl", records), write("a.tsv", table)):
        assert model.evaluate(f"en={path}", metrics="accuracy") == expected
    _, output, _ = cli("evaluate", published("gpt2"), "--data", "a.jsonl")
    assert f"accuracy {accuracy:.1%}" in output


def test_ties_count_as_wrong_and_other_data_is_scored_too(models):
    tie = jsonl("a.jsonl", [{"good": "A dog.", "bad": "A dog."}])
    text = write("a.de", "Ein Hund.")
    with pytest.warns(xlm.XLMWarning, match="score alike"):
        scores = models["masked"].evaluate([f"en={tie}", text])
    assert scores["minimal_pairs/en/accuracy"] == 0
    assert "masked/de/loss" in scores


def test_a_minimal_pair_with_a_blank_sentence_is_named(models):
    path = jsonl("a.jsonl", [{"good": "a", "bad": "b"}, {"good": "a", "bad": ""}])
    with pytest.raises(xlm.DataError, match="line 2: one of the two"):
        models["masked"].evaluate(path)
