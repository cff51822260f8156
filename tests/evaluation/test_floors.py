"""The scores that keep a translator's chrF honest."""

import json

import pytest
import sacrebleu

from tests.support import write
from xlm.evaluation.floors import failures_to_learn
from xlm.metrics.translation import translation_scores

SOURCES = ["Go.", "It rains today.", "No.", "We eat at noon.", "Go."]
REFERENCES = ["Geh.", "Heute regnet es.", "Nein.", "Wir essen mittags.", "Los."]


def chrf(written, **settings):
    return pytest.approx(sacrebleu.corpus_chrf(written, [REFERENCES], **settings).score)


def test_the_scores_are_sacrebleus_and_the_floors_need_no_translating():
    written = ["Geh.", "Es regnet heute.", "Nein.", "Wir essen.", "Geh."]
    scores = translation_scores(SOURCES, written, REFERENCES, ())
    assert scores["chrf"] == chrf(written) and scores["chrf++"] == chrf(written, word_order=2)
    assert scores["length_ratio"] == 36 / 43 and scores["chrf_copy"] == chrf(SOURCES)
    assert scores["chrf_wrong_source"] == chrf([written[n] for n in (2, 3, 0, 1, 2)])


def test_a_model_that_ignores_its_source_is_at_the_floor():
    scores = translation_scores(SOURCES, ["Wir essen heute."] * 5, REFERENCES, ())
    assert scores["chrf"] == scores["chrf_wrong_source"] > 20


def test_one_source_has_no_wrong_one():
    assert [*translation_scores(["Go."], ["Geh."], ["Geh."], ["floors"])] == ["chrf_copy"]


def test_evaluate_prints_them_unasked_and_each_by_name(models, pairs, cli):
    write("a.tsv", "".join(f"{en}\t{de}\n" for en, de in pairs[:6]))
    command = ["evaluate", models["translation"].path, "--data", "en,de=a.tsv", "--to", "de"]
    shown = cli(*command)[1]
    assert all(f"{n} " in shown for n in ("chrf++", "length ratio", "chrf copy", "wrong source"))
    scores = json.loads(cli(*command, "--metrics", "floors", "length_ratio", "--json")[1])
    metrics = {name.rpartition("/")[2] for name in scores}
    assert metrics == {
        "chrf_copy",
        "chrf_wrong_source",
        "length_ratio",
        "chrf_word_for_word",
        "bleu_word_for_word",
    }


def test_pure_tlm_says_if_it_has_learnt_nothing_from_the_pairs():
    idle = {"valid/tlm/en-de/loss": 4.0, "valid/tlm/en-de/gain": 0.03}
    (message,) = failures_to_learn(idle)
    assert "tlm/en-de is 0.03" in message and "--translate-share 0" in message
    assert not failures_to_learn(idle | {"valid/tlm/en-de/gain": 0.3})
    assert not failures_to_learn(idle | {"valid/translation/en-de/loss": 3.0})
    assert not failures_to_learn({"valid/tlm/en-de/gain": 0.03})  # of a masked model
