"""Capitals and accents are lost only on request."""

import pytest

import xlm
from tests.support import SPECK, options_of, write

NAMES = "Rose B-PER\nsaw O\na O\nrose O\n\n" * 9


@pytest.mark.parametrize(
    ("flags", "keeps_case"), [({}, True), ({"tokenizer": "word"}, False)], ids=["implied", "asked"]
)
def test_a_taggers_words_keep_their_capitals_and_its_options_repeat_that(flags, keeps_case):
    data = write("names.conll", NAMES)
    model = xlm.train(**SPECK | flags, task="tag", train=data, valid=data, min_freq=2, max_update=1)
    repeated = xlm.train(preset="checkpoints/options.toml", savedir="again", device="cpu")
    for tokenizer in (model.tokenizer, repeated.tokenizer):
        assert (tokenizer.encode("Rose") != tokenizer.encode("rose")) == keeps_case


def test_trimming_for_a_tagger_keeps_accents_that_split_its_words(published):
    data = write("names.conll", "thé́̀ B-PER\nḍọ̀g̣ O\nçạ́ṭ O\n\n" * 9)
    flags = {"task": "tag", "init": published("xlm-roberta"), "trim_vocab": True}
    options = options_of(**flags, train=data, valid=data)
    assert options.extend_vocab > 0
    assert not options.strip_accents
