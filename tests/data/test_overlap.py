"""Validation rows are not trained on, and data that a run would not use is asked about."""

import pytest
import torch

import xlm
from tests.support import SPECK, jsonl, options_of, state_of, write
from xlm.config import options_class
from xlm.data.holdout import split_block
from xlm.data.reader import read_source
from xlm.training.data import find_data


def lines(name, rows):
    return write(name, "".join(f"{row}\n" for row in rows))


def sentences(start, stop):
    return [f"This is sentence number {number} here." for number in range(start, stop)]


def trained_rows(train, valid, **flags):
    sources = find_data(options_class()(train=tuple(train), valid=tuple(valid), **flags))
    rows = []
    for source in sources.train:
        for block in read_source(source):
            rows += zip(*split_block(block, sources.held_out)[0].sides, strict=True)
    return rows


def data_of(**flags):
    trainer = xlm.Trainer(**SPECK | flags)
    trainer.close()
    return trainer.data


WRITERS = {
    "causal": lambda name, texts: lines(name, texts),
    "translation": lambda name, texts: lines(f"{name}.tsv", [f"{t}\t{t[::-1]}" for t in texts]),
    "classify": lambda name, texts: lines(
        f"{name}.tsv", ["text\tlabel", *(f"{t}\t{'odd' if '1' in t else 'even'}" for t in texts)]
    ),
    "tag": lambda name, texts: lines(
        f"{name}.conll", [t.replace(" ", " O\n") + " B-LOC\n" for t in texts]
    ),
}


@pytest.mark.parametrize("task", WRITERS)
def test_rows_of_the_validation_data_leave_training(task):
    train = WRITERS[task]("first", sentences(0, 60))
    valid = WRITERS[task]("second", sentences(50, 70))
    data = data_of(task=task, train=train, valid=valid)
    language = data.train.languages[0]
    assert (data.train.rows(language), data.valid.rows(language)) == (50, 20)
    assert any("dropped 10 (also in the validation data)" in note for note in data.notes)
    assert (
        data_of(task=task, train=train, valid=valid, train_on_all=True).train.rows(language) == 60
    )


def test_records_of_the_validation_data_leave_training():
    records = [{"document": text, "summary": "A sentence."} for text in sentences(0, 70)]
    train = jsonl("a.jsonl", records[:60])
    valid = jsonl("b.jsonl", records[50:])
    assert data_of(template="summary", train=train, valid=valid).train.rows("und") == 50


def test_a_document_that_all_records_share_does_not_take_them_along():
    context = " ".join(sentences(0, 3))
    records = [
        {"context": context, "question": f"Is {n} there?", "answer": "no"} for n in range(40)
    ]
    train = jsonl("a.jsonl", records[:30])
    valid = jsonl("b.jsonl", records[28:])
    assert data_of(template="qa", train=train, valid=valid).train.rows("und") == 28


def test_the_vocabulary_has_not_seen_them():
    train = lines("a.txt", [*sentences(0, 20), "A zebra ran off."])
    for text, is_known in (("A horse ran off.", True), ("A zebra ran off.", False)):
        data = data_of(train=train, valid=lines("b.txt", [text]), tokenizer="word")
        assert ("zebra" in data.tokenizer.tokens) == is_known


def test_either_side_counts_in_every_file():
    train = [
        "en,de,fr="
        + lines("a.tsv", ["I go.\tIch gehe.\tJe vais.", "I eat.\tIch esse.\tJe mange."]),
        "de=" + lines("a.txt", ["Ich gehe.", "Ich bleibe."]),
    ]
    valid = ["de,cs=" + lines("b.tsv", ["Ich gehe.\tJdu."])]
    assert trained_rows(train, valid) == [("I eat.", "Ich esse.", "Je mange."), ("Ich bleibe.",)]


def test_stock_phrases_stay_but_repeated_sentences_leave():
    train = lines("a.txt", ["Yes.", "= = History = =", *sentences(0, 2)] * 10)
    valid = lines("b.txt", ["Yes.", "= = History = =", *sentences(0, 1)])
    kept = {text for (text,) in trained_rows([train], [valid])}
    assert kept == {"Yes.", "= = History = =", *sentences(1, 2)}


def test_a_canned_answer_does_not_take_all_its_rows_along():
    rows = [f"{text}\tThank you, and we will be in touch soon." for text in sentences(0, 40)]
    train = "en,de=" + lines("a.tsv", rows[:30])
    assert len(trained_rows([train], ["en,de=" + lines("b.tsv", rows[29:])])) == 29


def test_a_document_loses_the_passages_that_are_validated_on():
    train = lines("a.txt", sentences(0, 600))
    valid = lines("b.txt", sentences(311, 700))
    text = "".join(passage for (passage,) in trained_rows([train], [valid], lines="document"))
    assert "number 250 " in text and "number 370 " not in text


def test_a_copy_of_the_training_data_leaves_nothing():
    with pytest.raises(xlm.DataError, match=r"none of it is left.*--train-on-all"):
        data_of(train=lines("a.txt", sentences(0, 9)), valid=lines("b.txt", sentences(0, 9)))


def test_the_same_files_are_allowed_and_labelled(train, corpus, caplog):
    caplog.set_level("INFO")
    train(valid=corpus, max_update=1)
    assert "validation, on training data: en 200 lines" in caplog.text
    assert "(on training data) (best)" in caplog.text


def test_scores_of_the_training_files_are_labelled(models, corpus, caplog):
    models["causal"].evaluate("en=" + lines("new.txt", sentences(0, 9)), metrics="loss")
    assert "is training data" not in caplog.text
    models["causal"].evaluate(corpus, metrics="loss")
    assert "pairs.tsv is training data" in caplog.text


def test_a_shard_that_is_validated_on_leaves_training():
    shards = [lines("wiki/a.txt", sentences(0, 9)), lines("wiki/b.txt", sentences(9, 12))]
    assert len(trained_rows(["wiki"], shards[1:])) == 9


def test_a_stored_run_goes_on_with_the_data_that_it_had(train, caplog):
    """Such a run has read all of a folder, as one language, and has kept the overlap."""
    for name, start in (("en.txt", 0), ("de.txt", 30), ("test.txt", 60)):
        lines(f"corpus/{name}", sentences(start, start + 30))
    valid = lines("b.txt", sentences(50, 70))
    train(train="und=corpus", valid=valid, train_on_all=True, max_update=2, stop_after=1)
    state = state_of("checkpoints")
    state["file_layouts"] = {}
    del state["args"]["train_on_all"]
    state["args"]["train"] = ["corpus"]
    torch.save(state, "checkpoints/checkpoint_last.pt")
    xlm.train(re_training="checkpoints", device="cpu")
    assert state_of("checkpoints")["data"] == state["data"]
    assert "changed" not in caplog.text


# Data that would not be used


@pytest.mark.parametrize("task", ["translation", "classify"])
def test_text_that_the_task_does_not_read_is_asked_about(corpus, labelled, task):
    own = corpus if task == "translation" else labelled
    data = [own, "en=" + write("plain.txt", "A dog.\n")]
    for flags in ({"train": data}, {"train": own, "valid": data}):
        with pytest.raises(xlm.DataError, match=rf"does not read .*plain.txt.*{task}\+masked"):
            data_of(task=task, **flags)
    assert data_of(task=f"{task}+masked", train=data).train.languages
    assert data_of(task=task, train=data, trust_data=True).train.languages


def test_idle_columns_and_a_file_named_twice_are_asked_about():
    text = lines("wiki/a.txt", sentences(0, 9))
    with pytest.raises(xlm.DataError, match="--columns would have no effect"):
        data_of(train=text, columns="text")
    with pytest.raises(xlm.DataError, match=r"named more often: .*a\.txt"):
        data_of(train=["wiki", text])


def test_one_stage_of_a_recipe_is_enough_to_use_a_file(train, corpus):
    data = [corpus, "en=" + lines("plain.txt", sentences(0, 9))]
    recipe = '[[stage]]\ntask = "{}"\n[[stage]]\ntask = "translation"\n'
    with pytest.raises(xlm.DataError, match="does not read"):
        train(preset=write("r.toml", recipe.format("translation")), train=data, max_update=1)
    model = train(preset=write("r.toml", recipe.format("masked")), train=data, max_update=1)
    assert list(model.tasks) == ["translation"]


# --init


def test_a_translator_is_tuned_as_a_translator(models, corpus, caplog):
    caplog.set_level("INFO")
    options = options_of(init=models["translation"].path, train=corpus)
    assert (options.task, options.best_metric) == ("translation", "valid/chrf")
    assert (options.translate_share, options.reverse_share, options.calibrate) == (0.9, 0.3, True)
    assert "not kept" not in caplog.text
    options_of(init=models["translation"].path, train=corpus.replace("en,de=", "en,fr="))
    assert "languages are not kept: this model will not translate en-de" in caplog.text
