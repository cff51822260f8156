import errno
import logging
import shutil
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import xlm
from tests.support import write
from xlm.config import TrainOptions
from xlm.data.arrays import mapped
from xlm.data.cache import Cache
from xlm.data.dataset import encode_source
from xlm.data.formats import ReadOptions
from xlm.data.holdout import HeldOut
from xlm.data.sources import find_sources
from xlm.data.vocabulary import balanced_sample
from xlm.text.splitters import SPECIALS, Words
from xlm.training.data import find_data, learn_tokenizer, prepare_data


def encoded(path, tokenizer, **options):
    (source,) = find_sources([path], ReadOptions(**options), pairs=False)
    return encode_source(source, tokenizer, HeldOut(), Cache("cache")).train.sides[0].tokens


def prepared(**flags):
    options = TrainOptions.of(flags)
    sources = find_data(options)
    return prepare_data(options, sources, learn_tokenizer(options, sources, options.vocab_size))


def text_of(data, corpus, language):
    stream = corpus.stream(language)
    return data.tokenizer.decode(stream.read(np.array([0]), np.array([len(stream)]), 1)[0])


def test_large_arrays_are_memory_mapped():
    ids = mapped(path := Path(write("a.tokens", bytes(1 << 20))))
    with path.open("r+b") as file:
        file.write(b"\7")
    assert (ids[0], len(ids)) == (7, 1 << 18)


def test_each_line_ends_in_eos(tokenizer):
    tokens = encoded(write("a.txt", " The dog. \n\nA cat.\n"), tokenizer)
    assert tokens.tolist() == [*tokenizer.encode("The dog."), 3, *tokenizer.encode("A cat."), 3]


@pytest.mark.parametrize("size", [65_535, 65_536, 65_537])
def test_the_highest_id_survives(size):
    tokenizer = xlm.Tokenizer(Words([*SPECIALS, *(f"w{n}" for n in range(6, size))]))
    assert encoded(write("a.txt", f"w{size - 1}\n"), tokenizer).tolist() == [size - 1, 3]


def test_the_cache_is_keyed_by_content_and_tokenizer(tokenizer):
    for name in ("a.txt", "moved.txt"):
        encoded(write(name, "The dog.\n"), tokenizer)
    assert len(list(Path("cache").glob("tokens-*/"))) == 1
    assert tokenizer.decode(encoded(write("a.txt", "The fog.\n"), tokenizer)) == "The fog.\n"
    other = xlm.Tokenizer.learn(["The fog."], kind="char")
    assert other.decode(encoded("a.txt", other)) == "The fog.\n"


@pytest.mark.parametrize("victim", ["train0.tokens", "manifest.json"])
def test_a_half_written_entry_is_rebuilt(tokenizer, victim):
    path = write("a.txt", "The dog sleeps.\n")
    encoded(path, tokenizer)
    (entry,) = Path("cache").glob("tokens-*/")
    write(entry / victim, (entry / victim).read_bytes()[:4])
    write(entry.with_suffix(".partial") / "train0.tokens", "left by a kill")
    assert tokenizer.decode(encoded(path, tokenizer)) == "The dog sleeps.\n"
    assert not list(Path("cache").glob("*.partial"))


def test_an_entry_that_is_damaged_but_has_its_size_is_rebuilt(tokenizer):
    path = write("a.txt", "The dog sleeps.\n")
    encoded(path, tokenizer)
    (tokens,) = Path("cache").glob("tokens-*/train0.tokens")
    write(tokens, bytes(tokens.stat().st_size))
    assert tokenizer.decode(encoded(path, tokenizer)) == "The dog sleeps.\n"


def test_two_builders_of_one_entry_both_succeed(tokenizer, caplog):
    caplog.set_level(logging.INFO, "xlm")
    path = write("a.txt", "The dog sleeps.\n" * 20_000)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: encoded(path, tokenizer), range(2))
    assert np.array_equal(first, second)
    assert caplog.text.count("Tokenizing") == 1


@pytest.mark.parametrize("kind", ["bpe", "word", "char"])
def test_a_very_long_line_gives_the_tokens_of_the_whole(pairs, kind):
    line = " ".join(en for en, _ in pairs * 80)
    tokenizer = xlm.Tokenizer.learn([en for en, _ in pairs], kind=kind)
    expected = [*tokenizer.encode(line), 3, *tokenizer.encode("The end."), 3]
    assert encoded(write("a.txt", f" {line} \nThe end."), tokenizer).tolist() == expected


@pytest.mark.parametrize("separator", ["\n", " "])
def test_memory_is_flat_from_one_to_ten_times_the_corpus(separator, monkeypatch):
    for size in (
        "textfile.CHUNK_BYTES",
        "data.files.CHUNK_CHARACTERS",
        "data.sniff.HEAD_BYTES",
        "data.sniff.LONGEST_LINE",
        "data.blocks.BLOCK_CHARACTERS",
    ):
        monkeypatch.setattr(f"xlm.{size}", 1 << 14)
    monkeypatch.setattr("xlm.data.holdout.MOST_ROWS", 10)
    peaks = []
    for count in (3000, 30_000):
        lines = (f"the {n % 97} dogs see the {n // 97 % 89} cats today" for n in range(count))
        path = write(f"{count}.txt", separator.join(lines))
        tracemalloc.start()
        prepared(train=path, tokenizer="word")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_the_vocabularys_sample_is_bounded_and_balanced():
    big = write("a.en", "".join(f"english {n:05}\n" for n in range(16_000)))
    small = write("b.ne", "".join(f"nepalii {n:05}\n" for n in range(160)))
    sources = find_sources([big, small], ReadOptions(), pairs=False)
    sample = balanced_sample(sources, HeldOut(), alpha=0.5, limit=20_000)
    shares = Counter(line[:7] for line in sample)
    assert sum(map(len, sample)) <= 20_020
    assert shares["english"] / shares["nepalii"] == pytest.approx(10, rel=0.05)
    assert max(line for line in sample if line[0] == "e") > "english 15900"


def test_a_document_keeps_its_spacing(tokenizer):
    play = "ROMEO:\n  But soft,  what light\n\n\tdef f():\n" * 40
    path = write("play.txt", play)
    data = prepared(train=path, valid=path, lines="document")
    assert text_of(data, data.train, "und") == play + "\n"  # <eos> closes the file
    assert tokenizer.decode(encoded(path, tokenizer, lines="document")) == play + "\n"


def test_held_out_text_is_trained_on_through_no_source_pair_or_tokenizer():
    rows = range(300)
    sources = [
        "en,de=" + write("a.tsv", "".join(f"en{n}!\tde{n}!\n" for n in rows)),
        "de,fr=" + write("b.tsv", "".join(f"de{n}!\tfr{n}!\n" for n in rows)),
        "fr=" + write("c.txt", "".join(f"fr{n}!\n" for n in rows)),
    ]
    options = TrainOptions.of({"train": sources, "task": "translation", "tokenizer": "word"})
    learnt = learn_tokenizer(options, find_data(options), 0)
    knows_all = xlm.Tokenizer.learn([f"en{n}! de{n}! fr{n}!" for n in rows], kind="word")
    data = prepare_data(options, find_data(options), knows_all)
    for language in ("en", "de", "fr"):
        held = set(text_of(data, data.valid, language).split())
        assert len(held) >= 6
        assert not held & set(text_of(data, data.train, language).split())
        assert not held & set(learnt.tokens)


def test_the_held_out_slice_does_not_depend_on_order():
    lines = [f"line {n}\n" for n in range(500)]
    slices = []
    for name, ordered in (("a.txt", lines), ("b.txt", lines[::-1])):
        data = prepared(train=write(name, "".join(ordered)))
        slices.append(sorted(text_of(data, data.valid, "und").splitlines()))
    assert slices[0] == slices[1]
    assert len(slices[0]) == 10


def test_dropped_pairs_are_counted_by_reason():
    path = write("a.tsv", "a b\tx y\na b\t\na\tx y\na b\tx y z w\nc d\ty z\n")
    data = prepared(train=path, valid=path, tokenizer="word")
    pairs = data.train.pairs("src", "tgt", [(2, 9), (1, 3)])
    assert list(pairs.dropped.values()) == [1, 1, 1]
    assert data.tokenizer.decode(pairs.second.read(np.array([1]), 1)[0]) == "y z"
    assert data.train.rows("src") == 5  # text tasks still read the other side


def test_a_file_in_two_pairs_is_one_text():
    for language in ("en", "de", "fr"):
        write(f"t.{language}", f"{language} one\n{language} two\n")
    data = prepared(train=["en,de=t.en,t.de", "en,fr=t.en,t.fr"], valid="t.en")
    assert data.train.rows("en") == 2


def test_the_same_bytes_as_tsv_and_as_csv_are_two_entries(tokenizer):
    text = "Go away,Geh weg\n" * 3 + "Yes\n" * 2
    assert len(encoded("en=" + write("a.tsv", text), tokenizer))
    with pytest.raises(xlm.DataError, match="--columns"):
        encoded("en=" + write("a.csv", text), tokenizer)


def test_without_flock_no_marker_blocks_a_requeued_job(train, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    train(cache_dir="cache", max_update=2, stop_after=1)
    for entry in Path("cache").glob("*-*/"):
        shutil.rmtree(entry)
        write(entry.with_suffix(".lock"), "1\nanother-node\n")
    write("checkpoints/.lock", "1\nanother-node\n")
    xlm.train(re_training="checkpoints", device="cpu")
    assert "cannot be locked" in caplog.text and not list(Path("cache").glob("*.partial"))
