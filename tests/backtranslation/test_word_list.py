import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.backtranslation.cipher import lines, pairs_of, plain_texts
from tests.backtranslation.runs import batches_of, prepared
from tests.support import metrics_of, write
from xlm.backtranslation.data import is_plain
from xlm.backtranslation.word_list import WordList
from xlm.backtranslation.words import Words
from xlm.data.cache import Cache


def word_by_word(pair, **flags):
    """Return a function that translates a text by the word list of a run with these flags."""
    data = prepared(preset="unsupervised", **flags).data
    texts = [data.train.only(is_plain).sentences(language) for language in pair]
    word_list = WordList(Words(data.tokenizer), pair, texts, data.train, Cache())

    def translate(text, language):
        tokens = torch.tensor([data.tokenizer.encode(text)])
        (translation,) = word_list.translate(tokens, language, random.Random(0))
        return data.tokenizer.decode(translation)

    return translate


def test_a_dictionary_is_never_held_out_and_overrides_the_induced_list(caplog):
    dictionary = "en,xx=" + write("words.tsv", "the\tъъ\n" + "one two\tthree four five\n")
    flags = {"train": [*plain_texts(200), dictionary], "masked_share": 0, "word_list_share": 0.9}
    tokenizer, batches = batches_of(preset="unsupervised", max_update=10, **flags)
    source_words = []
    for batch in batches:
        if batch.name == "word_by_word/xx-en":
            for row, source_length in zip(batch.tokens, batch.prefix, strict=True):
                source_words += tokenizer.decode(row[:source_length]).split()
    assert "ъъ" in source_words
    assert "1 en-xx pairs are not trained on" in caplog.text
    assert not any("/translation/" in name for name in metrics_of("checkpoints")[-1])


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_a_dictionary_matches_phrases_and_words_without_spaces(kind):
    english = "so, hot dog"
    chinese = "这，热狗"
    texts = ["en=" + lines("a.en", [english] * 9), "zh=" + lines("a.zh", [chinese] * 9)]
    dictionary = "en,zh=" + write("words.tsv", "hot dog\t热狗\nso\t这\n")
    translate = word_by_word(
        ("en", "zh"), train=[*texts, dictionary], valid=texts, tokenizer=kind, vocab_size=290
    )
    assert translate(english, "en").endswith("热狗")
    assert translate(chinese, "zh").endswith(" hot dog")


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_a_dictionary_matches_hyphens_and_a_lines_first_word(kind):
    dictionary = "en,xx=" + write("words.tsv", "mother-in-law\tъъ\n")
    translate = word_by_word(("en", "xx"), train=[*plain_texts(50), dictionary], tokenizer=kind)
    assert translate("mother-in-law mother-in-law", "en") == "ъъ ъъ"


@pytest.mark.parametrize(("languages", "is_swapped"), [("en,xx", False), ("xx,en", True)])
def test_a_dictionary_with_swapped_columns_is_noticed(languages, is_swapped, caplog):
    texts = plain_texts(200)
    words = sorted(set(Path("a.txt").read_text().split()))
    pairs_of("words.tsv", words[:30])
    prepared(preset="unsupervised", train=[*texts, f"{languages}=words.tsv"])
    assert ("dictionary pairs looks like" in caplog.text) == is_swapped


@pytest.mark.parametrize("has_dictionary", [False, True])
def test_texts_that_share_too_little_are_named(caplog, has_dictionary):
    train = plain_texts(300)
    if has_dictionary:
        counts = Counter(Path("a.txt").read_text().split())
        train.append(pairs_of("words.tsv", [word for word, _ in counts.most_common(40)]))
    prepared(preset="unsupervised", train=train, vocab_size=1500)
    assert ("en and xx texts share too little" in caplog.text) != has_dictionary
