"""A limit that the user has not written gives way, as long as the model has room."""

import pytest

import xlm
from tests.support import SPECK, jsonl, write

DOCUMENT = "The dog sees the cat. " * 100
OWN_LIMIT = """
field = [
    {name = "document", marker = "<document>", limit = 12},
    {name = "summary", marker = "<summary>", target = true},
]
"""


def learn(document=DOCUMENT, summary="A dog.", **flags):
    records = [{"document": f"{document}{number}", "summary": summary} for number in range(3)]
    data = jsonl("a.jsonl", records)
    run = {"template": "summary", "train": data, "max_update": 1, "show_samples": 0}
    return xlm.train(**SPECK | {"tokenizer": "word"} | run | flags)


def score_of(model, ending):
    return model.score({"document": DOCUMENT + ending, "summary": "A dog."})


def test_a_field_outgrows_a_shipped_templates_limit(caplog):
    caplog.set_level("INFO", "xlm")
    model = learn()
    assert "cut to" not in caplog.text
    assert score_of(model, "dog") != score_of(model, "cat")


def test_a_long_target_is_scored_and_written_whole():
    model = learn(document="A dog. ", summary=DOCUMENT)
    tokens = len(model.tokenizer.encode(DOCUMENT))
    assert model.score({"document": "A dog.", "summary": DOCUMENT}).tokens == tokens + 1
    assert model.tasks["prompted"].options.longest_target >= tokens


def test_a_limit_of_the_users_own_cuts():
    model = learn(template=write("own.toml", OWN_LIMIT))
    with pytest.warns(xlm.XLMWarning, match="cut as in training"):
        assert score_of(model, "dog") == score_of(model, "cat")


def test_records_beyond_the_models_positions_are_asked_about():
    with pytest.raises(xlm.DataError, match="To cut them, give --record-len 508"):
        learn(architecture="gpt2")
    model = learn(architecture="gpt2", record_len=508)
    with pytest.raises(xlm.DataError, match="Shorten its longest field"):
        model.generate({"document": DOCUMENT})
    with pytest.raises(xlm.DataError, match="Shorten its longest field"):
        score_of(model, "dog")
