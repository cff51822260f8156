import itertools
import random
import unicodedata

import pytest
import sentencepiece

import xlm
from tests.support import write
from xlm.loading import load_vocabulary
from xlm.text.learn import learn_subwords
from xlm.text.splitters import SPACE_MARK, SPECIALS, WordCache

AWKWARD = [
    "x² ½ tʰa น้ำ नेपाली ọ̀rọ̀",
    "👩‍👩‍👧 🇳🇵",
    "می‌خواهم ශ්‍රී",
    "  two  spaces\tand a tab ",
    "a literal ▁ and▁▁more",
    "ﬁ Ａ ſ \u2028 \x85 \x0c \x00",
]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("is_trained_on", [True, False])
def test_subwords_lose_nothing(kind, is_trained_on):
    tokenizer = xlm.Tokenizer.learn(AWKWARD if is_trained_on else ["plain text"], kind=kind)
    for text in AWKWARD:
        assert tokenizer.decode(tokenizer.encode(text)) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize("seed", range(5))
def test_random_text_survives(tokenizer, seed):
    rng = random.Random(seed)
    pool = [*"the dog ▁<>\t\n", "<eos>", *(chr(rng.randrange(0xD800)) for _ in range(40)), "😀"]
    for _ in range(100):
        text = unicodedata.normalize("NFC", "".join(rng.choices(pool, k=rng.randrange(30))))
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert not set(ids) & set(tokenizer.controls.values())


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_the_size_is_only_an_upper_bound(kind):
    few = xlm.Tokenizer.learn([f"line number {n}" for n in range(20)], kind=kind, size=32000)
    assert 262 < len(few) < 1000
    han = ["".join(chr(0x4E00 + start + i) for i in range(25)) for start in range(0, 5000, 25)]
    tokenizer = xlm.Tokenizer.learn(han, kind=kind, size=1000)
    assert len(tokenizer) <= 1000
    assert [tokenizer.decode(tokenizer.encode(line)) for line in han] == han


def test_a_size_below_the_bytes_is_refused():
    with pytest.raises(xlm.OptionError, match="264 or more"):
        xlm.Tokenizer.learn(["text"], size=200)


def test_tags_count_towards_the_size(models):
    tokens = models["translation"].tokenizer.tokens
    assert len(tokens) == 400
    assert tokens[-2:] == ["<2de>", "<2en>"]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word"])
def test_control_tokens_in_text_stay_text(kind):
    text = "a <mask> b <eos> <pad> <2de> <unk>"
    tokenizer = xlm.Tokenizer.learn([text] * 50, kind=kind).with_controls(["<2de>"])
    assert tuple(tokenizer.tokens[:6]) == SPECIALS
    assert len(set(tokenizer.tokens)) == len(tokenizer)
    ids = tokenizer.encode(text)
    if kind == "word":
        assert tokenizer.decode(ids) == "a <unk> b <unk> <unk> <unk> <unk>"
    else:
        assert not set(ids) & set(tokenizer.controls.values())
        assert tokenizer.decode(ids) == text


def test_words_are_lower_cased_and_thinned_by_min_freq(train):
    text = write("words.txt", "The cat\nthe Dog\nTHE dog\n")
    tokenizer = train(train=[text], valid=[text], min_freq=2).tokenizer
    assert tokenizer.tokens[6:] == ["the", "dog"]
    assert tokenizer.encode("The  cat") == [6, tokenizer.unk_id]


def test_a_foreign_sentencepiece_model_keeps_its_ids(pairs, train):
    sentences = iter(en for en, _ in pairs)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix="theirs", vocab_size=120, minloglevel=2
    )
    theirs = sentencepiece.SentencePieceProcessor("theirs.model")
    ours = train(tokenizer="theirs.model", task="masked").tokenizer
    assert ours.encode(pairs[0][0]) == theirs.encode(pairs[0][0])
    assert ours.eos_id == theirs.eos_id()
    assert ours.tokens[120:] == ["<pad>", "<sep>", "<mask>"]
    assert load_vocabulary("checkpoints/text.field")[0].controls == ours.controls


@pytest.mark.parametrize("content", [b"", b"not a model", b"\x80\x04cut"])
def test_what_is_no_vocabulary_is_named(content):
    with pytest.raises(xlm.CheckpointError, match=r"cannot use the vocabulary odd\.model"):
        load_vocabulary(write("odd.model", content))


def assert_same_ids_as_sentencepiece(encode_lines, splitter, pairs):
    reference = sentencepiece.SentencePieceProcessor(model_proto=splitter.to_bytes())
    rng = random.Random(0)
    parts = [*" ".join(pairs[0] + pairs[1]).split(), *" " * 20, *"\t\n\xa0é漢", "<unk>"]
    for _ in range(20):
        texts = ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(30)]
        expected = reference.encode(texts)
        ids, lengths = encode_lines(texts)
        assert ids.tolist() == list(itertools.chain(*expected))
        assert lengths.tolist() == [len(row) for row in expected]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("verbatim", [False, True])
def test_a_batch_of_lines_gets_sentencepieces_own_ids(pairs, kind, verbatim):
    splitter = learn_subwords([en + "  " + de for en, de in pairs], kind, 500, verbatim)
    assert splitter.encodes_words_independently == (kind == "bpe" and not verbatim)
    assert_same_ids_as_sentencepiece(splitter.encode_lines, splitter, pairs)


def test_a_word_cache_that_overflows_gives_the_same_ids(tokenizer, pairs):
    splitter = tokenizer.splitter
    space_id = splitter.tokens.index(SPACE_MARK)
    cache = WordCache(splitter.processor.encode, space_id, SPACE_MARK, capacity=500)
    assert_same_ids_as_sentencepiece(cache.encode, splitter, pairs)


def test_an_unknown_kind_of_tokenizer_is_named(tokenizer):
    with pytest.raises(ValueError, match="unknown kind 'morphs'"):
        xlm.Tokenizer.from_state(tokenizer.to_state() | {"kind": "morphs"})


def test_turkish_capitals_find_their_words_and_english_keeps_its_own():
    turkish = xlm.Tokenizer.learn(["iyi bir ışık", "Irmak"], kind="word")
    for tokenizer in (turkish, xlm.Tokenizer.from_state(turkish.to_state())):
        assert tokenizer.decode(tokenizer.encode("İyi bir Işık ırmak")) == "iyi bir ışık ırmak"
    english = xlm.Tokenizer.learn(["It is in Diyarbakır or İzmir", "I like it"], kind="word")
    assert english.decode(english.encode("IT izmir")) == "it izmir"
