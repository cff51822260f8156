import unicodedata
from pathlib import Path

import pytest

import xlm
from tests.backtranslation.cipher import english, lines
from tests.backtranslation.runs import MIXED, prepared
from tests.support import SPECK, same_weights
from xlm.backtranslation.data import is_plain
from xlm.backtranslation.diacritics import Restorer, lacking_marks

GRAVE = "\u0300"
ACUTE = "\u0301"
PAIRED = ["Àwọn ọmọ ní owó", "ó ní ilé", "ilé ni èyí", "owó ni èyí"]


@pytest.mark.parametrize(
    ("line", "restored"),
    [
        ("awọn ọmọ ni ile", "àwọn ọmọ ní ilé"),
        ("ile ni eyi", "ilé ni èyí"),  # the neighbours tell ni from ní
        ('AWỌN  Ọmọ, "Owo" 12', 'ÀWỌN  Ọmọ, "Owó" 12'),
        ("Buhari ni owo", "Buhari ní owó"),
        ("awon ile", "awon ilé"),  # the dot below is not a mark that the text lacks
        ("owò ile eyi", "owò ilé èyí"),
        ("àwọn ní ile", "àwọn ní ile"),
        (f"{ACUTE}ile İ ẞ 東京 {GRAVE}", f"{ACUTE}ile İ ẞ 東京 {GRAVE}"),
        ("", ""),
    ],
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_only_lacking_marks_are_added(line, restored, form):
    paired = [unicodedata.normalize(form, text) for text in PAIRED]
    if line == restored:  # a line that gains nothing also keeps its form
        restored = unicodedata.normalize(form, restored)
    line = unicodedata.normalize(form, line)
    assert Restorer(paired, GRAVE + ACUTE)(line) == restored


@pytest.mark.parametrize(
    ("plain", "lacking"),
    [
        (["awọn ọmọ ni owo"] * 200, GRAVE + ACUTE),
        (["àwọn ọmọ ni owo"] * 200, ACUTE),
        (["awọn ọmọ ni owo"] * 20, ""),  # too little to tell
        (PAIRED * 200, ""),
        (["ọmọ ní owó Chelsea Manchester United Arsenal Liverpool"] * 200, ""),  # another topic
        (PAIRED * 200 + ["ami"] * 9000, ""),  # one word that is spelt otherwise
    ],
)
def test_a_mark_is_lacking_if_the_same_words_mostly_go_without_it(plain, lacking):
    assert lacking_marks(plain, [*PAIRED * 200, "àmì"]) == lacking


@pytest.fixture
def flags():
    pairs = (f"{text}\t{text.replace('e', 'é')}" for text in english(200, seed=1))
    train = [f"en,xx={lines('pairs.tsv', pairs)}", f"xx={lines('plain.txt', english(200, seed=2))}"]
    return SPECK | {"task": MIXED, "train": train, "calibrate": False, "best_metric": "loss"}


def plain_text_of(corpus, tokenizer):
    """The tokens of the plain text, in the vocabulary's order."""
    counts = corpus.only(is_plain).counts("xx")
    return "".join(tokenizer.decode([token]) * int(count) for token, count in enumerate(counts))


@pytest.mark.parametrize("restores", [True, False])
def test_training_reads_the_plain_text_with_the_marks_and_says_so(flags, restores):
    before = Path("plain.txt").read_bytes()
    valid = [flags["train"][0], f"xx={lines('dev.txt', english(200, seed=3))}"]
    data = prepared(**flags, valid=valid, restore_diacritics=restores).data
    text = plain_text_of(data.train, data.tokenizer)
    if restores:
        assert text.count("é") > 10 * text.count("e")
    else:
        assert "é" not in text
    assert ("plain.txt: lacks most of the diacritics" in "\n".join(data.notes)) == restores
    assert "é" not in plain_text_of(data.valid, data.tokenizer)
    assert Path("plain.txt").read_bytes() == before


def test_resuming_is_exact_with_another_cache(flags, caplog):
    xlm.train(**flags, max_update=8, savedir="whole")
    xlm.train(**flags, max_update=8, stop_after=3)
    xlm.train(re_training="checkpoints", device="cpu", cache_dir="other")
    assert same_weights("whole", "checkpoints")
    assert "has changed" not in caplog.text
