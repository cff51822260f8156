import json
from pathlib import Path

import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, f1_score

import xlm
from tests.huggingface.published import open_folder
from tests.support import SPECK, jsonl, metrics_of, randomised, same_weights, state_of, write
from xlm.sample import sample_labelled

ROWS = sample_labelled("en", 400, seed=1)
TEXTS = [text for text, _ in ROWS[:6]]
# Of a probability in float32, whose sums depend on a batch's shape and on the implementation.
ROUNDING = 1e-5
BRIEF = {"task": "classify", "max_update": 3, "ngrams": False, "device": "cpu", "threads": 1}
SMALL = SPECK | {"task": "classify", "batch_tokens": None}


def table(name, rows, header=("text", "label")):
    if header:
        rows = [header, *rows]
    return write(name, "".join("\t".join(row) + "\n" for row in rows))


def pair_table():
    """Pairs of sentences, labelled by whether they have the same tense."""
    rows = []
    for (first, first_tense), (second, second_tense) in zip(ROWS, ROWS[50:], strict=False):
        rows.append((first, second, "yes" if first_tense == second_tense else "no"))
    return table("pairs.tsv", rows, ("premise", "hypothesis", "label"))


@pytest.fixture(scope="module")
def tenses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenses")
    valid = [
        table(folder / "valid.en.tsv", sample_labelled("en", 60, seed=2)),
        table(folder / "valid.de.tsv", sample_labelled("de", 60, seed=2)),
    ]
    return xlm.train(
        **SMALL | {"embed_dim": 32, "vocab_size": 600, "dropout": 0},
        train=table(folder / "train.en.tsv", ROWS),
        valid=valid,
        max_epoch=6,
        best_metric="classify/en/accuracy",
        savedir=folder / "run",
    )


def test_it_learns_in_one_language_and_is_validated_in_several(tenses):
    rows = [row for row in metrics_of(tenses.path.parent) if "valid/loss" in row]
    accuracies = [row["valid/classify/en/accuracy"] for row in rows]
    assert max(accuracies) > 0.75
    assert "valid/classify/de/macro_f1" in rows[0]
    best = state_of(tenses.path)
    updates = [row["update"] for row in rows]
    assert accuracies[updates.index(best["iteration"])] == max(accuracies)
    assert best["args"]["labels"] == ["future", "past", "present"]
    assert best["args"]["batch_size"] == 16


def test_scores_are_those_of_scikit_learn(tenses):
    rows = sample_labelled("de", 80, seed=5)
    scores = tenses.evaluate("de=" + table("test.tsv", rows), batch_size=7)
    gold = [label for _, label in rows]
    predicted = tenses.generate([text for text, _ in rows])
    macro_f1 = f1_score(gold, predicted, average="macro")
    assert scores["classify/de/accuracy"] == pytest.approx(accuracy_score(gold, predicted))
    assert scores["classify/de/macro_f1"] == pytest.approx(macro_f1)


def test_generate_prints_labels_with_probabilities(tenses, cli):
    results = tenses.classify(TEXTS)
    for text, result in zip(TEXTS, results, strict=True):
        assert tenses.classify(text).probabilities == pytest.approx(
            result.probabilities, abs=ROUNDING
        )
        assert sum(result.probabilities.values()) == pytest.approx(1)
        assert result.probability == max(result.probabilities.values())
    command = ["generate", "--checkpoint", tenses.path, "--input", write("in", f"{TEXTS[0]}\n\n")]
    assert cli(*command)[1] == f"{results[0].label}\t{results[0].probability:.4f}\n\n"
    first, blank = map(json.loads, cli(*command, "--format", "jsonl")[1].splitlines())
    assert first["label"] == results[0].label
    assert len(first["probabilities"]) == 3
    assert blank == {"label": ""}


def test_a_model_that_does_not_classify_says_how_to_get_one(models):
    with pytest.raises(xlm.CheckpointError, match="--task classify"):
        models["causal"].classify("A text.")


def test_pairs_resume_exactly_and_need_both_texts():
    flags = SMALL | {"train": pair_table(), "max_update": 30}
    xlm.train(**flags, savedir="whole")
    xlm.train(**flags, stop_after=25)
    model = xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("whole", "checkpoints")
    assert model.classify("A dog.<TAB>A cat.").label in ("yes", "no")
    with pytest.raises(xlm.DataError, match="has no <TAB>"):
        model.classify("A dog.")
    with pytest.raises(xlm.DataError, match=r"has 1 text.*the model reads 2"):
        model.evaluate(table("single.tsv", [("A dog.", "yes")]))


def test_the_sample_has_labels_and_mixes_with_masking():
    model = xlm.train(**SMALL | {"task": "masked+classify", "max_update": 3})
    assert model.classify("The <mask> will sing.").label in ("past", "present", "future")
    assert "<mask>" not in model.generate("The <mask> will sing.")


def test_a_head_goes_on_for_the_same_labels_and_starts_afresh_for_others(tenses):
    flags = BRIEF | {"init": tenses.path, "lr": 1e-12}
    before = xlm.load(tenses.export("alone", ngrams=False)).classify(TEXTS[0])

    without_future = [(text, label) for text, label in ROWS if label != "future"]
    kept = xlm.train(**flags, train=table("fewer.tsv", without_future)).classify(TEXTS[0])
    assert kept.probabilities == pytest.approx(before.probabilities, abs=ROUNDING)

    renamed = [(text, label.upper()) for text, label in ROWS]
    fresh = xlm.train(**flags, train=table("renamed.tsv", renamed)).classify(TEXTS[0])
    assert fresh.probability < 0.5 < before.probability


@pytest.mark.parametrize(
    "origin", ["masked", "translation", "xlm", "bert", "xlm-roberta", "llama3"]
)
@pytest.mark.parametrize("paired", [False, True])
def test_it_exports_as_a_sequence_classifier_and_comes_back(models, published, origin, paired):
    flags = BRIEF | {"train": pair_table() if paired else table("train.tsv", ROWS)}
    if origin == "xlm":
        flags = SMALL | flags | {"architecture": "xlm", "hidden_dim": 64}
    elif origin in models:
        flags["init"] = models[origin].path
    else:
        flags["init"] = published(origin)
    model = xlm.train(**flags)
    randomised(model.tasks["classify"])

    # The texts differ in length, so that padding is tested too.
    texts = [" ".join(text.split()[:length]) for length, text in enumerate(TEXTS, start=1)]
    sides = [texts, texts[::-1]] if paired else [texts]
    prompts = ["\t".join(row) for row in zip(*sides, strict=True)]
    _, tokenizer = open_folder(model.export("out"))
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    with torch.no_grad():
        logits = theirs(**tokenizer(*sides, padding=True, return_tensors="pt")).logits

    labels = theirs.config.id2label.values()
    for ours in (model, xlm.load("out")):
        for result, row in zip(ours.classify(prompts), logits.softmax(1).tolist(), strict=True):
            expected = dict(zip(labels, row, strict=True))
            assert result.probabilities == pytest.approx(expected, abs=ROUNDING)


def test_labels_may_be_numbers_and_blank_ones_are_dropped(caplog):
    records = []
    for number, (text, _) in enumerate(ROWS):
        records.append({"hypothesis": "B.", "premise": text, "label": number % 11})
    records.append(records[0] | {"label": " "})
    with caplog.at_level("INFO"):
        model = xlm.train(**SMALL | BRIEF, train=jsonl("t.jsonl", records))
    assert model.tasks["classify"].labels == tuple(map(str, range(11)))
    assert "dropped 1 (with a blank text or label)" in caplog.text
    assert "\tB.  →" in caplog.text  # the premise comes first


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            lambda: {"train": write("t.txt", "\n".join(TEXTS))},
            "--task classify needs a table",
        ),
        (lambda: {"train": table("t.tsv", [(t, "a") for t in TEXTS])}, "1 different label"),
        (lambda: {"columns": ["label", "text"]}, "Is that the right column"),
        (lambda: {"train": table("t.tsv", [*ROWS, ("Go.", "Past.")])}, "'Past.' and 'past'"),
        (lambda: {"columns": ["text"]}, "one or two texts and a label"),
        (lambda: {"train": table("t.tsv", zip(TEXTS, TEXTS, strict=True), ())}, "does not show"),
        (lambda: {"valid": table("v.tsv", [("A dog.", "Past")])}, "has the label.s. Past, but"),
        (lambda: {"labels": ["past", "present"]}, "has the label.s. future, but"),
    ],
)
def test_mistaken_data_is_named_before_anything_is_written(flags, message):
    with pytest.raises(xlm.DataError, match=message):
        xlm.train(**SMALL | {"train": table("train.tsv", ROWS)} | flags())
    assert not Path("checkpoints").exists()


def test_labels_stay_text_in_the_model_card():
    labels = ["<img src=x.png>", "[x](https://a.org) *y*"]
    rows = [(text, labels[number % 2]) for number, (text, _) in enumerate(ROWS[:20])]
    xlm.train(**SPECK, task="classify", train=table("a.tsv", rows), max_update=1).export(
        "out", ngrams=False
    )
    card = Path("out/README.md").read_text()
    assert r"&lt;img src=x.png&gt;" in card
    assert r"\[x\](https\://a.org) \*y\*" in card
    assert "<img" not in card
