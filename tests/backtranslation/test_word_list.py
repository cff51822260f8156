import itertools
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

import xlm
from tests.backtranslation.cipher import english, lines, pairs_of, plain_texts
from tests.backtranslation.runs import MIXED, batches_of, prepared
from tests.support import SPECK, metrics_of, write
from xlm.backtranslation.data import is_plain
from xlm.backtranslation.word_list import WordList
from xlm.backtranslation.words import Words
from xlm.data.cache import Cache
from xlm.text.splitters import Subwords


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


def test_a_small_dictionary_with_swapped_columns_is_refused():
    plain_texts(200)
    texts = ["yy=a.txt", "xx=b.txt"]
    words = sorted(set(Path("a.txt").read_text().split()))
    pairs_of("words.tsv", words[:15])
    with pytest.raises(xlm.DataError, match=r"seem swapped.*as in yy,xx=FILE"):
        prepared(preset="unsupervised", train=[*texts, "xx,yy=words.tsv"])
    prepared(preset="unsupervised", train=[*texts, "yy,xx=words.tsv"])
    prepared(preset="unsupervised", train=[*texts, "xx,yy=words.tsv"], trust_data=True)


def test_sentence_pairs_are_not_left_unused_as_a_dictionary():
    train = [*plain_texts(50), pairs_of("pairs.tsv", english(30, seed=4))]
    with pytest.raises(xlm.DataError, match=r"sentence pairs.*translation\+backtranslation"):
        prepared(preset="unsupervised", train=train)
    prepared(task=MIXED, train=train)


def test_a_model_with_nothing_to_start_from_gets_a_word_list():
    flags = {"task": "backtranslation", "train": plain_texts(50)}
    assert prepared(**flags).options.word_list_share == 0.2
    assert prepared(**flags, word_list_share=0).options.word_list_share == 0


def count_calls(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call."""
    calls = []
    function = getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_a_dictionary_is_encoded_in_a_few_calls_and_only_once(monkeypatch):
    words = ["".join(letters) for letters in itertools.product("abdeghin", repeat=4)]
    flags = {"preset": "unsupervised", "train": [*plain_texts(50), pairs_of("words.tsv", words)]}
    calls = count_calls(monkeypatch, Subwords, "encode")
    prepared(**flags)
    assert len(calls) < len(words) / 4
    assert any(len(texts) >= len(words) for _, texts, _ in calls)

    calls.clear()
    prepared(**flags)
    assert sum(len(texts) for _, texts, _ in calls) < len(words) / 4


LANGUAGES = ["en", "de", "fr", "es", "it", "pt", "nl", "sv", "da", "fi", "pl", "cs"]


def texts_in(languages):
    """Each language has one sentence, whose words end in its name."""
    train = []
    for language in languages:
        sentence = f"one{language} two{language} six{language}"
        train.append(f"{language}=" + lines(f"{language}.txt", [sentence] * 9))
    return {"preset": "unsupervised", "train": train, "valid": train, "tokenizer": "word"}


@pytest.mark.parametrize(("count", "lists"), [(3, 3), (4, 3), (12, 11)])
def test_word_lists_and_validation_grow_linearly_with_the_languages(monkeypatch, count, lists):
    made = count_calls(monkeypatch, WordList, "__init__")
    model = xlm.train(**SPECK | texts_in(LANGUAGES[:count]), max_update=1)
    assert len(made) == lists
    validated = [name for name in metrics_of("checkpoints")[-1] if name.endswith("/copied")]
    assert len(validated) == 2 * lists
    assert len(model.tasks["backtranslation"].directions) == count * (count - 1)


def test_a_pair_without_a_list_is_translated_through_the_first_language():
    flags = texts_in(LANGUAGES[:4]) | {"masked_share": 0, "word_list_share": 0.99}
    tokenizer, batches = batches_of(**flags, max_update=24)
    directions = set()
    for batch in batches:
        origin, _, target = batch.name.removeprefix("word_by_word/").partition("-")
        directions.add(frozenset([origin, target]))
        for row, source_length in zip(batch.tokens, batch.prefix, strict=True):
            words = tokenizer.decode(row[:source_length]).split()
            assert all(word.endswith(origin) for word in words)
    assert any("en" not in direction for direction in directions)


def test_a_dictionary_and_the_best_metric_keep_their_pair_among_many_languages(monkeypatch):
    made = count_calls(monkeypatch, WordList, "__init__")
    flags = texts_in(LANGUAGES[:4])
    flags["train"] = [*flags["train"], "de,fr=" + write("words.tsv", "onede\tonefr\n")]
    prepared(**flags, best_metric="backtranslation/es-fr/round_trip_gain")
    pairs = {"-".join(arguments[2]) for arguments in made}
    assert pairs == {"en-de", "en-fr", "en-es", "de-fr"}


@pytest.mark.parametrize("has_dictionary", [False, True])
def test_texts_that_share_too_little_are_named(caplog, has_dictionary):
    train = plain_texts(300)
    if has_dictionary:
        counts = Counter(Path("a.txt").read_text().split())
        train.append(pairs_of("words.tsv", [word for word, _ in counts.most_common(40)]))
    prepared(preset="unsupervised", train=train, vocab_size=1500)
    assert ("en and xx texts share too little" in caplog.text) != has_dictionary
