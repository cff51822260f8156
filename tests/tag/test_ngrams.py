"""The regression that a tagger adds to its network."""

import logging

import pytest
import torch

import xlm
from tests.support import state_of
from tests.tag.test_task import FLAGS, SENTENCES, UNSEEN, conll, respelt, tags_of, words_of
from xlm.tag.ngrams import NgramTagger

TITLED = [(["Mr", name, "came"], [0, 1, 0]) for name in ("Adé", "Musa", "Obi", "Kofi")]
PLACED = [(["in", name, "today"], [0, 2, 0]) for name in ("Kano", "Èkó", "Jos", "Accra")]


def fitted(rows, labels=3):
    sentences, targets = zip(*rows, strict=True)
    return NgramTagger.fit(sentences, targets, labels)


def test_an_unseen_name_is_told_by_its_neighbours_and_a_known_one_without_its_accents():
    model = fitted((TITLED + PLACED) * 3, labels=4)
    sentences = [["Mr", "Zulu", "came"], [], ["in", "Zulu", "today"], ["Ade"], ["Eko"]]
    logits = model.logits(sentences)
    assert logits[:6].argmax(1).tolist() == [0, 1, 0, 0, 2, 0]
    assert logits[6, 1] > logits[6, 2] and logits[7, 2] > logits[7, 1]
    assert logits.softmax(1)[:, 3].max() < 1e-6  # no word had that label


def test_only_a_sentence_with_known_words_is_familiar():
    model = fitted(TITLED + PLACED)
    assert (
        model.familiarity([["Mr", "Zulu", "came"], [], ["Herr", "Zulu"]]).tolist()
        == [1] * 3 + [0] * 2
    )


def test_a_single_word_is_enough_to_fit():
    assert fitted([(["Adé"], [1])]).logits([["Obi"]]).argmax(1).tolist() == [1]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its network has hardly learnt, so what it knows is the n-grams'."""
    folder = tmp_path_factory.mktemp("mixed")
    train = "en=" + conll(folder / "train.txt", SENTENCES[:250])
    valid = "en=" + conll(folder / "valid.txt", SENTENCES[250:])
    return xlm.train(**FLAGS, train=train, valid=valid, max_update=2, savedir=folder / "run")


def test_the_mixture_is_what_tags_and_what_is_scored(mixed):
    data = "en=" + conll("test.txt", UNSEEN)
    scores = mixed.evaluate(data)
    assert scores["tag/en/f1_network"] < 0.5 < 0.9 < scores["tag/en/f1"]
    assert scores["tag/en/f1_ngrams"] > 0.9
    assert mixed.evaluate(data, metrics=["f1"])["tag/en/f1"] == scores["tag/en/f1"]

    right = []
    for sentence, tagged in zip(UNSEEN, mixed.tag(list(map(words_of, UNSEEN))), strict=True):
        right += map(str.__eq__, tagged.tags, tags_of(sentence))
    assert sum(right) / len(right) == scores["tag/en/accuracy"]
    assert mixed.tag([[], []])[1].tags == []


def test_in_a_foreign_text_the_network_tags_alone(mixed):
    foreign = respelt(UNSEEN, lambda word: f"{word}zq")
    task = mixed.tasks["tag"]
    sentences = [words_of(UNSEEN[0]), words_of(foreign[0])]
    of_network = torch.randn(2 * len(UNSEEN[0]), len(task.labels))
    is_kept = (task._mixed(of_network, sentences) == of_network).all(1)
    assert is_kept.tolist() == [False] * len(UNSEEN[0]) + [True] * len(UNSEEN[0])


def test_a_mixture_is_exported_only_whole_or_on_request(mixed):
    with pytest.raises(xlm.CheckpointError, match="this tagger adds character n-grams"):
        mixed.export("out")
    assert (mixed.export("out", ngrams=False) / "config.json").is_file()
    sentences = list(map(words_of, UNSEEN))
    assert xlm.load(mixed.export("a.xlm", as_="model")).tag(sentences) == mixed.tag(sentences)
    stored = state_of(mixed.path)["calibration"]["tag"]["ngrams"]
    assert all(isinstance(value, torch.Tensor) for value in stored.values())  # and no word


def test_without_ngrams_they_are_only_a_floor(caplog):
    caplog.set_level(logging.INFO, "xlm")
    data = "en=" + conll("train.txt", SENTENCES)
    model = xlm.train(**FLAGS, train=data, max_update=2, ngrams=False)
    assert "Validation tag/en: F1" in caplog.text
    assert "The n-grams beat the network" in caplog.text
    scores = model.evaluate("en=" + conll("test.txt", UNSEEN))
    assert scores["tag/en/f1"] < scores["tag/en/f1_ngrams"]
    assert "tag/en/f1_network" not in scores
