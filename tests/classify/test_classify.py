import json
from pathlib import Path

import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, f1_score

import xlm
from tests.huggingface.published import open_folder
from tests.support import SPECK, metrics_of, randomised, same_weights, state_of, write
from xlm.classify.data import LabelFormat
from xlm.data.formats import ReadOptions
from xlm.data.reader import read_source
from xlm.data.sources import find_sources
from xlm.sample import sample_labelled

ROWS = sample_labelled("en", 400, seed=1)
TEXTS = [text for text, _ in ROWS[:6]]
BRIEF = {"task": "classify", "max_update": 3, "device": "cpu", "threads": 1}
SMALL = SPECK | {"task": "classify", "batch_tokens": None}


def table(name, rows, header=("text", "label")):
    return write(name, "".join("\t".join(row) + "\n" for row in [header, *rows] if row))


def pair_table(name="pairs.tsv"):
    rows = [
        (a, b, "yes" if x == y else "no") for (a, x), (b, y) in zip(ROWS, ROWS[50:], strict=False)
    ]
    return table(name, rows, ("premise", "hypothesis", "label"))


@pytest.fixture(scope="module")
def tenses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenses")
    valid = [table(folder / f"valid.{n}.tsv", sample_labelled(n, 60, 2)) for n in ("en", "de")]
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
    assert max(accuracies) > 0.75 and "valid/classify/de/macro_f1" in rows[0]
    best = state_of(tenses.path)
    assert best["iteration"] == rows[accuracies.index(max(accuracies))]["update"]
    assert (best["args"]["labels"], best["args"]["batch_size"]) == (
        ["future", "past", "present"],
        16,
    )


def test_scores_are_those_of_scikit_learn(tenses):
    rows = sample_labelled("de", 80, seed=5)
    scores = tenses.evaluate("de=" + table("test.tsv", rows), batch_size=7)
    wanted, found = [label for _, label in rows], tenses.generate([text for text, _ in rows])
    assert scores["classify/de/accuracy"] == pytest.approx(accuracy_score(wanted, found))
    assert scores["classify/de/macro_f1"] == pytest.approx(f1_score(wanted, found, average="macro"))


def test_generate_prints_labels_with_probabilities(tenses, cli):
    results = tenses.classify(TEXTS)
    for text, result in zip(TEXTS, results, strict=True):
        assert tenses.classify(text).probabilities == pytest.approx(result.probabilities, abs=1e-5)
        assert sum(result.probabilities.values()) == pytest.approx(1)
        assert result.probability == max(result.probabilities.values())
    command = ["generate", "--checkpoint", tenses.path, "--input", write("in", f"{TEXTS[0]}\n\n")]
    assert cli(*command)[1] == f"{results[0].label}\t{results[0].probability:.4f}\n\n"
    first, blank = map(json.loads, cli(*command, "--format", "jsonl")[1].splitlines())
    assert first["label"] == results[0].label and len(first["probabilities"]) == 3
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
    some = xlm.train(**flags, train=table("some.tsv", [r for r in ROWS if r[1] != "future"]))
    expected = tenses.classify(TEXTS[0]).probabilities
    assert some.classify(TEXTS[0]).probabilities == pytest.approx(expected, abs=1e-5)
    other = xlm.train(**flags, train=table("other.tsv", [(t, x.upper()) for t, x in ROWS]))
    assert other.classify(TEXTS[0]).probability < 0.5 < tenses.classify(TEXTS[0]).probability


@pytest.mark.parametrize(
    "origin", ["masked", "translation", "xlm", "bert", "xlm-roberta", "llama3"]
)
@pytest.mark.parametrize("paired", [False, True])
def test_it_exports_as_a_sequence_classifier_and_comes_back(models, published, origin, paired):
    flags = BRIEF | {"train": pair_table() if paired else table("train.tsv", ROWS)}
    if origin == "xlm":
        flags = SMALL | flags | {"architecture": "xlm", "hidden_dim": 64}
    else:
        flags["init"] = models[origin].path if origin in models else published(origin)
    model = xlm.train(**flags)
    randomised(model.tasks["classify"])
    short = [" ".join(text.split()[:n]) for n, text in enumerate(TEXTS, 1)]
    sides = [short, short[::-1]][: 1 + paired]
    prompts = list(map("\t".join, zip(*sides, strict=True)))
    _, tokenizer = open_folder(model.export("out"))
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    with torch.no_grad():
        expected = theirs(**tokenizer(*sides, padding=True, return_tensors="pt")).logits.softmax(1)
    for each in (model, xlm.load("out")):
        for result, row in zip(each.classify(prompts), expected.tolist(), strict=True):
            labels = theirs.config.id2label.values()
            assert [result.probabilities[n] for n in labels] == pytest.approx(row, abs=1e-5)


THREE = [("A dog runs.", "a"), ("We sing, loudly.", "b"), ("It rains.", "a"), ("Go on!", "a")]


@pytest.mark.parametrize(
    ("name", "header", "row", "columns"),
    [
        ("t.tsv", "id\ttext\tlabel\n", "7\t{0}\t{1}\n", ()),
        ("t.tsv", "Sentiment\tReview\n", "{1}\t{0}\n", ()),
        ("t.tsv", "", "{0}\t{1}\n", ()),
        ("t.txt", "", "{1}\t{0}\n", ()),
        ("t.csv", "title,text,topic,label\n", 'A title,"{0}",news,{1}\n', ()),
        ("t.csv", "Tweet;Class\n", "{0};{1}\n", ()),
        ("t.csv", "x,y,z\n", '{1},Other words,"{0}"\n', ("z", "x")),
        ("t.csv", "v1,v2\n", '{1},"{0}"\n', ()),
        ("t.csv", "tweet,label,label_text\n", '"{0}",{1},kind {1}\n', ()),
        ("t.tsv", "gold_label\tsentence1_parse\tsentence1\tlabel1\n", "{1}\t( {0} )\t{0}\tc\n", ()),
        ("t.jsonl", "", '{{"idx": 3, "sentence": "{0}", "label": "{1}"}}\n', ()),
    ],
)
def test_the_text_and_the_label_are_found(name, header, row, columns):
    path = write(name, header + "".join(row.format(*each) for each in THREE))
    (source,) = find_sources([path], ReadOptions(columns=columns), [LabelFormat()])
    (block,) = read_source(source)
    assert list(zip(*block.sides, block.payload, strict=True)) == THREE


def test_labels_may_be_numbers_and_blank_ones_are_dropped(caplog):
    rows = [{"hypothesis": "B.", "premise": t, "label": n % 11} for n, (t, _) in enumerate(ROWS)]
    path = write("t.jsonl", "\n".join(map(json.dumps, [*rows, rows[0] | {"label": " "}])))
    with caplog.at_level("INFO"):
        model = xlm.train(**SMALL | BRIEF, train=path)
    assert model.tasks["classify"].labels == tuple(map(str, range(11)))
    assert "dropped 1 (with a blank text or label)" in caplog.text and "\tB.  →" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            lambda: {"train": write("t.txt", "\n".join(TEXTS))},
            "needs a table with a text and a label",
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


def labelled_rows(path):
    from xlm.classify.data import LabelFormat

    (source,) = find_sources([path], ReadOptions(), [LabelFormat()])
    blocks = read_source(source)
    return [row for block in blocks for row in zip(*block.sides, block.payload, strict=True)]


ENTAILED = [(f"A man has {n} dogs.", f"He has {n} pets.", "ab"[n % 2]) for n in range(20)]


@pytest.mark.parametrize(
    "header",
    [("premise", "hypo"), ("sentence1", "b"), ("question", "reply"), ("query", "passage"),
     ("text", "text_pair")],
)  # fmt: skip
def test_half_a_pairs_name_brings_the_other_half(header):
    assert labelled_rows(table("a.tsv", ENTAILED, (*header, "label"))) == ENTAILED


@pytest.mark.parametrize(
    "header", ["question explanation label", "tweet remark label", "tweet target stance"]
)
def test_a_named_text_stays_alone(header):
    assert labelled_rows(table("a.tsv", ENTAILED, header.split())) == [r[::2] for r in ENTAILED]


def test_a_short_hypothesis_and_a_text_that_looks_like_an_id():
    rows = [(a, f"{n} pets", label) for n, (a, _, label) in enumerate(ENTAILED)]
    assert labelled_rows(table("a.tsv", rows, ("premise", "hypo", "label"))) == rows
    rows = [(f"C{'CO'[n % 2] * n}(=O)C1", "ab"[n % 2]) for n in range(20)]
    assert labelled_rows(table("b.tsv", rows)) == rows


def test_a_first_row_with_a_rare_label_is_no_header():
    rows = [("It was so so.", "neither good nor bad"), *(row[::2] for row in ENTAILED)]
    assert labelled_rows(table("a.tsv", rows, None)) == rows


@pytest.mark.parametrize("wider", [3, 17])
def test_rows_with_more_annotators_have_their_label_last(wider):
    header = "index captionID pairID sentence1_binary_parse sentence2_binary_parse sentence1_parse"
    header += " sentence2_parse sentence1 sentence2 label1 gold_label"
    rows = [
        (
            str(n),
            f"{n}.jpg#1",
            f"{n}.jpg#1r",
            *[f"( {a} )"] * 4,
            a,
            b,
            *"baaba"[: 5 if n < wider else 1],
            label,
        )
        for n, (a, b, label) in enumerate(ENTAILED)
    ]
    assert labelled_rows(table("a.tsv", rows, header.split())) == ENTAILED


def test_a_header_of_whole_phrases_is_no_class():
    rows = [(text, {"a": "yes", "b": "no"}[label]) for text, _, label in ENTAILED]
    lines = [("Customer comment (free text)", "Is it positive?"), *rows]
    assert labelled_rows(write("a.csv", "\n".join(map(",".join, lines)))) == rows


def test_a_label_for_unlabelled_rows_is_named():
    rows = [(text, str(n % 3 - 1)) for n, (text, _, _) in enumerate(ENTAILED)]
    with pytest.warns(xlm.XLMWarning, match="the label '-1' is learnt as a class"):
        xlm.Trainer(**SPECK, task="classify", train=table("a.tsv", rows))


def test_labels_stay_text_in_the_model_card():
    labels = {"a": "<img src=x.png>", "b": "[x](https://a.org) *y*"}
    rows = [(text, labels[label]) for text, _, label in ENTAILED]
    xlm.train(**SPECK, task="classify", train=table("a.tsv", rows), max_update=1).export("out")
    card = Path("out/README.md").read_text()
    assert r"&lt;img src=x.png&gt;" in card and r"\[x\](https\://a.org) \*y\*" in card
    assert "<img" not in card
