import logging
import random
import string
from pathlib import Path

import pytest
import torch
import transformers
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.pipeline import make_pipeline

import xlm
from tests.classify.test_classify import ROUNDING, ROWS, SMALL, table
from tests.huggingface.published import open_folder
from tests.support import same_weights, state_of
from xlm.classify import ngrams
from xlm.classify.ngrams import NgramModel
from xlm.classify.task import Classifier
from xlm.sample import sample_labelled
from xlm.tasks.mixing import NETWORK_ALONE, fit_mixture

TEST = sample_labelled("en", 80, seed=9)
TEXTS = [text for text, _ in TEST]
GOLD = [label for _, label in TEST]


def textbook(rows):
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    regression = LogisticRegression(C=30, max_iter=300)
    return make_pipeline(vectorizer, regression).fit(*zip(*rows, strict=True))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its network has hardly learnt, so validation favours the n-grams."""
    folder = tmp_path_factory.mktemp("mixed")
    return xlm.train(
        **SMALL,
        train="en=" + table(folder / "train.tsv", ROWS[:60]),
        valid="en=" + table(folder / "valid.tsv", sample_labelled("en", 40, seed=2)),
        train_on_all=True,
        max_update=2,
        savedir=folder / "run",
    )


@pytest.mark.parametrize("labels", [("future", "past", "present"), ("future", "present")])
def test_the_model_is_the_textbook_one(labels):
    rows = [(text, label) for text, label in ROWS[:90] if label in labels]
    all_labels = ["future", "past", "present"]
    targets = [all_labels.index(label) for _, label in rows]
    model = NgramModel.fit([text for text, _ in rows], targets, len(all_labels))
    ours = model.logits([*TEXTS, "", "字"]).softmax(1)[:, [all_labels.index(x) for x in labels]]
    # The weights are stored with three digits, and the regression stops near its optimum.
    assert ours.numpy() == pytest.approx(textbook(rows).predict_proba([*TEXTS, "", "字"]), abs=0.01)


def test_much_text_is_sampled_from_all_of_the_file(monkeypatch):
    monkeypatch.setattr(ngrams, "_MOST_CHARACTERS", 1000)
    monkeypatch.setattr("xlm.tasks.regression._MOST_WEIGHTS", 20)
    model = NgramModel.fit(["good thing"] * 500 + ["awful item"] * 500, [0] * 500 + [1] * 500, 2)
    assert model.label_rows.sum() == 100 and model.label_rows.min() > 30
    assert model.weights.shape == (10, 2)


def test_one_label_or_no_letters_give_a_constant_answer():
    assert NgramModel.fit(["a b", "c"], [1, 1], 3).logits(["d"]).argmax() == 1
    assert NgramModel.fit([" ", " "], [0, 1], 2).logits(["d"]).tolist() == [[0, 0]]


def test_evaluate_scores_what_generate_answers_beside_the_floor(mixed):
    data = "en=" + table("test.tsv", TEST)
    scores = mixed.evaluate(data)
    floor = textbook(ROWS[:60]).predict(TEXTS)
    assert scores["classify/en/accuracy_ngrams"] == pytest.approx(accuracy_score(GOLD, floor))
    assert scores["classify/en/f1_ngrams"] == pytest.approx(f1_score(GOLD, floor, average="macro"))
    whole = f1_score(GOLD, mixed.generate(TEXTS), average="macro")
    assert scores["classify/en/macro_f1"] == pytest.approx(whole)
    assert whole > scores["classify/en/f1_network"] + 0.1
    assert mixed.evaluate(data, metrics="macro_f1") == {
        "classify/en/macro_f1": pytest.approx(whole)
    }


def test_an_export_behaves_as_it_was_scored_or_is_refused(mixed, cli):
    status, _, message = cli("export", mixed.path, "out")
    assert status == 2 and "--no-ngrams" in message

    assert cli("export", mixed.path, "out", "--no-ngrams")[0] == 0
    _, tokenizer = open_folder("out")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    with torch.no_grad():
        logits = theirs(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    predicted = [theirs.config.id2label[index] for index in logits.argmax(1).tolist()]
    scores = mixed.evaluate("en=" + table("test.tsv", TEST))
    assert scores["classify/en/accuracy_network"] == pytest.approx(accuracy_score(GOLD, predicted))

    shared = xlm.load(mixed.export("model.pt", as_="model"))
    expected = mixed.classify(TEXTS[0]).probabilities
    assert shared.classify(TEXTS[0]).probabilities == pytest.approx(expected, abs=ROUNDING)
    with pytest.raises(xlm.OptionError, match="--no-ngrams is for transformers"):
        mixed.export("other.pt", as_="model", ngrams=False)


def test_a_run_ends_with_the_floor_and_judges_the_whole_model(caplog):
    caplog.set_level(logging.INFO, "xlm")
    flags = {"train": "en=" + table("a.tsv", ROWS), "valid": "en=" + table("b.tsv", TEST)}
    trainer = xlm.Trainer(**SMALL, **flags, max_update=1, lr=1e-9)
    Path("a.tsv").unlink()  # The n-grams are those of the rows that it has trained on.
    trainer.fit()
    assert "with n-grams; the network alone" in caplog.text and "not learnt" not in caplog.text
    with pytest.raises(xlm.OptionError, match="cannot change"):
        xlm.train(re_training="checkpoints", ngrams=False)


def test_without_ngrams_it_exports_and_still_has_its_floor(published, caplog):
    flags = {"train": "en=" + table("a.tsv", ROWS), "valid": "en=" + table("b.tsv", TEST)}
    model = xlm.train(**flags, task="classify", init=published("bert"), ngrams=False, max_update=2)
    assert "The n-grams beat the network" in caplog.text
    scores = model.evaluate("en=b.tsv")
    assert scores["classify/en/f1_ngrams"] > scores["classify/en/macro_f1"]
    assert (model.export("out") / "model.safetensors").exists()


def test_a_published_model_below_the_floor_gets_the_ngrams(published):
    flags = {"train": "en=" + table("a.tsv", ROWS), "valid": "en=" + table("b.tsv", TEST)}
    model = xlm.train(**flags, task="classify", init=published("bert"), max_update=2)
    scores = model.evaluate("en=b.tsv")
    assert scores["classify/en/macro_f1"] > scores["classify/en/f1_network"] + 0.1


@pytest.mark.parametrize(
    ("ngrams", "ngram_faults", "is_mixed"), [(None, 9, True), (None, 10, False), (True, 10, True)]
)
def test_unless_they_are_asked_for_the_ngrams_must_beat_the_network(
    mixed, ngrams, ngram_faults, is_mixed
):
    tokenizer = mixed.tasks["classify"].tokenizer
    task = Classifier(tokenizer, labels=["a", "b"], ngrams=ngrams, embed_dim=32, layers=1, heads=2)
    gold = torch.zeros(100, dtype=torch.long)
    of_network = torch.tensor([[0.0, 1.0]] * 10 + [[3.0, 0.0]] * 90)
    of_ngrams = torch.tensor([[3.0, 0.0]] * (100 - ngram_faults) + [[0.0, 1.0]] * ngram_faults)
    assert (task._choose_mixture(of_network, of_ngrams, gold) != NETWORK_ALONE) == is_mixed


def test_another_language_is_left_to_the_network(mixed):
    german = sample_labelled("de", 80, seed=9)
    model = mixed.tasks["classify"].ngram_model
    assert model.familiarity(TEXTS).mean() > 0.8
    assert model.familiarity([text for text, _ in german]).mean() < 0.05
    assert model.familiarity(["", "字"]).tolist() == [0, 0]
    russian = [("Собака спит.", "present"), ("Кошка спала.", "past"), ("Он будет.", "future")]
    scores = mixed.evaluate("ru=" + table("ru.tsv", russian), trust_data=True)
    assert scores["classify/ru/macro_f1"] == scores["classify/ru/f1_network"]


def test_the_rows_that_are_held_out_are_not_counted():
    rng = random.Random(0)
    rows = [("".join(rng.choices(string.ascii_lowercase, k=12)), "ab"[n % 2]) for n in range(300)]
    trainer = xlm.Trainer(**SMALL, train=table("noise.tsv", rows), max_update=1)
    counted = trainer.run().tasks["classify"].ngram_model.label_rows.sum()
    ((_, trained),) = trainer.data.train.encoded("labelled")
    assert counted == len(trained.ids) < len(rows)


def logits_with(right, rows=100):
    """Of two labels, of which the first is always the right one."""
    return torch.tensor([[1.0, 0.0] if row in right else [0.0, 1.0] for row in range(rows)])


@pytest.mark.parametrize(
    ("network", "counted", "is_mixed"),
    [
        (range(100), range(100), False),  # nothing is left to gain
        (range(90), range(92), True),
        (range(99), range(60), False),
    ],
)
def test_validation_decides_whether_to_mix(network, counted, is_mixed):
    gold = torch.zeros(100, dtype=torch.long)
    mixture = fit_mixture(
        logits_with(network), 10 * logits_with(counted), gold, Classifier.usual_mixture
    )
    assert (mixture != NETWORK_ALONE) == is_mixed


def test_two_lucky_rows_do_not_leave_the_network_alone():
    right, wrong = logits_with([0, 1], rows=2), logits_with([], rows=2)
    gold = torch.zeros(2, dtype=torch.long)
    assert fit_mixture(right, wrong, gold, Classifier.usual_mixture) != NETWORK_ALONE


def test_useless_ngrams_change_no_label():
    gold = torch.zeros(1000, dtype=torch.long)
    of_network = 3 * logits_with(range(900), 1000)
    of_ngrams = logits_with(range(0, 1000, 2), 1000)
    mixture = fit_mixture(of_network, of_ngrams, gold, Classifier.usual_mixture)
    assert mixture.logits(of_network, of_ngrams).argmax(1).equal(of_network.argmax(1))


@pytest.mark.parametrize(("power", "share"), [(0, 0.1), (0.5, 0.25), (1, 0.5)])
def test_logit_adjustment_favours_the_rare_label(power, share):
    """The texts tell nothing, so the network can learn only how common each label is."""
    rows = [("the same", "rare" if number % 10 == 0 else "usual") for number in range(400)]
    flags = {"train": table("a.tsv", rows), "valid": table("b.tsv", rows[:10]), "trust_data": True}
    flags |= {"train_on_all": True, "batch_size": 400, "dropout": 0, "max_update": 40}
    xlm.train(**SMALL, **flags, logit_adjustment=power, valid_share=0.01)
    result = xlm.load("checkpoints/checkpoint_last.pt").classify("the same")
    assert result.probabilities["rare"] == pytest.approx(share, abs=0.05)


def rows_read(trainer):
    texts = []
    for update in range(trainer.loader.epoch_length):
        trainer.progress.update = update
        for batch in trainer.loader.next_batches()[1]:
            texts += trainer.network.tokenizer.decode_rows(batch.tokens.tolist())
    trainer.close()
    return texts


@pytest.mark.parametrize(("share", "least", "most"), [(None, 0.2, 0.4), (0, 0, 0)])
def test_a_translators_lexicon_translates_some_training_rows(models, share, least, most):
    translator = models["translation"]
    flags = {"task": "classify", "init": translator.path, "train": "en=" + table("a.tsv", ROWS)}
    texts = rows_read(xlm.Trainer(**flags, translate_train=share, device="cpu"))
    # Subword dropout changes the tokens, and not the text.
    translated = [text for text in texts if text not in dict(ROWS)]
    assert least <= len(translated) / len(texts) <= most
    word_for_word = translator.tasks["translation"].lexicon("en", "de").word_for_word
    assert set(translated) <= {word_for_word(text) for text, _ in ROWS}


def test_a_run_with_translated_rows_resumes_exactly(models):
    flags = {"task": "classify", "init": models["translation"].path, "device": "cpu"}
    flags |= {"train": "en=" + table("a.tsv", ROWS[:60]), "max_update": 4}
    xlm.train(**flags, savedir="whole")
    xlm.train(**flags, stop_after=2)
    xlm.train(re_training="checkpoints", device="cpu")
    assert list(state_of("checkpoints")["lexicons"]) == ["en-de"]
    assert same_weights("whole", "checkpoints")
