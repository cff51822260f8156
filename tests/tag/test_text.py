"""To other tasks and commands, a file of tagged words is its sentences."""

import json
from pathlib import Path

import numpy as np
import pytest

import xlm
from tests.support import SPECK, write
from tests.tag.test_offsets import label_studio
from xlm.data.formats import ReadOptions
from xlm.data.reader import read_source
from xlm.data.sources import find_sources
from xlm.data.tagged.text import sentences_of
from xlm.sample import sample_tagged

TAGGED = sample_tagged(40, seed=1)
SENTENCES = [" ".join(word for word, _ in sentence) for sentence in TAGGED]
WORDS = sorted(set(" ".join(SENTENCES).split()) - {".", ","})


def rows(row, between="\n"):
    """In `row`, {s} numbers the sentence, and {pos} is a plain label."""
    blocks = []
    for s, sentence in enumerate(TAGGED):
        lines = [
            row.format(s=s, word=word, tag=tag, pos="NVA"[len(word) % 3]) for word, tag in sentence
        ]
        blocks.append("\n".join(lines) + "\n")
    return between.join(blocks)


def records():
    return [
        {"id": "a1", "tokens": text.split(), "ner_tags": [0] * len(text.split())}
        for text in SENTENCES
    ]


def texts(path, **options):
    (source,) = find_sources([f"en={path}"], ReadOptions(**options))
    sentences = []
    for block in read_source(source):
        sentences += block.sides[0]
    return sentences


FILES = {
    "a.conll": rows("{word} {tag}"),
    "words.conll": rows("{word}"),
    "names.txt": "-DOCSTART- -X- O\n\n" + rows("{word} {pos} {tag}"),
    "pos.txt": rows("{word} {pos}"),
    "pos.tsv": rows("{word}\t{pos}"),
    "a.csv": "sentence_id,word,tag\n" + rows('{s},"{word}",{tag}', between=""),
    "pos.csv": "word;pos;sentence\n" + rows("{word};{pos};{s}", between=""),
    "a.jsonl": "".join(json.dumps(record) + "\n" for record in records()),
    "a.json": json.dumps([label_studio(text, [(0, 1, "X")]) for text in SENTENCES]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_tagged_file_is_its_sentences(name):
    path = write(name, FILES[name])
    assert list(sentences_of(Path(path), None)) == SENTENCES
    assert texts(path) == SENTENCES


def test_options_can_still_ask_for_a_column_or_for_the_lines():
    path = write("a.csv", FILES["a.csv"])
    assert texts(path, columns=("word",)) == SENTENCES
    assert texts(path, columns=("tag",))[0] == TAGGED[0][0][1]
    assert "".join(texts(write("a.conll", FILES["a.conll"]), lines="document")) == FILES["a.conll"]


def in_groups(lines):
    return "\n\n".join("\n".join(lines[start : start + 6]) for start in range(0, len(lines), 6))


OTHER_FILES = {
    "words.txt": in_groups(WORDS),
    "dictionary.tsv": in_groups([f"{word}\t{word[::-1]}" for word in WORDS] * 3),
    "dictionary.txt": "\n".join(f"{word} {word[::-1]}" for word in WORDS),
    "lexicon.tsv": "word\tpos\n" + in_groups([f"{word}\t{'NVA'[len(word) % 3]}" for word in WORDS]),
    "counts.txt": "\n".join(f"{word} {len(word)}" for word in WORDS),
    "kings.txt": "Elizabeth I\nHenry V\nJames I\n\nVitamin B\nCharles I\n",
    "reviews.pos": "\n".join(SENTENCES),
    "labels.tsv": in_groups([f"{sentence}\tO" for sentence in SENTENCES]),
    "a.jsonl": json.dumps({"text": "Ada left.", "tokens": ["Ada", "left", "."], "tags": [1, 0, 0]}),
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_other_lists_and_tables_are_not_taken_for_one(name):
    assert sentences_of(Path(write(name, OTHER_FILES[name])), None) is None


@pytest.mark.parametrize("task", ["masked", "causal", "tag+masked"])
def test_a_language_model_learns_and_is_scored_on_the_sentences(task, cli):
    tagged = "en=" + write("a.conll", FILES["a.conll"])
    flags = SPECK | {"task": task, "tokenizer": "char", "max_update": 2}
    model = xlm.train(**flags, train=tagged, stop_after=1)
    assert "-" not in model.tokenizer.tokens  # as in B-PER
    model = xlm.train(re_training="checkpoints", device="cpu")
    plain = write("a.txt", "\n".join(SENTENCES))
    if task != "tag+masked":
        assert model.evaluate(tagged) == model.evaluate("en=" + plain)
        status, scores, _ = cli("score", "checkpoints", "--input", "a.conll")
        assert status == 0
        assert scores == cli("score", "checkpoints", "--input", plain)[1]


def test_embed_reads_the_sentences(models, cli):
    tagged = write("a.csv", FILES["a.csv"])
    plain = write("a.txt", "\n".join(SENTENCES))
    for path in (tagged, plain):
        assert (
            cli("embed", models["masked"].path, "--input", path, "--output", f"{path}.npy")[0] == 0
        )
    assert np.array_equal(np.load(f"{tagged}.npy"), np.load(f"{plain}.npy"))
