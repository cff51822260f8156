"""Where a tagged file's sentences are not all that it has, or are not laid out a word a line."""

import csv
import json

import numpy as np
import pytest

import xlm
from tests.support import SPECK, read_rows, state_of, write
from xlm.data.formats import ParallelText, ReadOptions
from xlm.data.reader import read_source
from xlm.data.sources import find_sources
from xlm.sample import sample_tagged
from xlm.tag.data import TagFormat

TAGGED = sample_tagged(40, seed=1)
WORDS = [[word for word, _ in sentence] for sentence in TAGGED]
TAGS = [[tag for _, tag in sentence] for sentence in TAGGED]
SENTENCES = [" ".join(words) for words in WORDS]


def conll(row="{word} {tag}", sentences=TAGGED):
    lines = []
    for sentence in sentences:
        for word, tag in sentence:
            lines.append(row.format(word=word, tag=tag, pos="NVA"[len(word) % 3]))
        lines.append("")
    return "\n".join(lines)


def tagged_rows(path):
    (source,) = find_sources([f"en={path}"], ReadOptions(), [TagFormat()])
    return [row for block in read_source(source) for row in block.payload]


# Aligned files


@pytest.mark.parametrize("specs", [["en,de=a.en,a.de"], ["a.en", "a.de"]])
def test_aligned_tagged_files_pair_their_sentences(specs):
    write("a.en", conll())
    write("a.de", conll(sentences=[[("So", "O"), *sentence] for sentence in TAGGED]))
    (source,) = find_sources(specs, ReadOptions(), [ParallelText()])
    (block,) = read_source(source)
    assert list(block.sides[0]) == SENTENCES
    assert list(block.sides[1]) == [f"So {sentence}" for sentence in SENTENCES]


def test_a_tagged_file_aligns_with_plain_lines_if_they_are_as_many():
    write("a.conll", conll())
    write("b.txt", "\n".join(SENTENCES))
    assert read_rows("en,de=a.conll,b.txt") == [(text, text) for text in SENTENCES]
    write("c.txt", "\n".join(SENTENCES[1:]))
    with pytest.raises(xlm.DataError, match="40 tagged sentences"):
        read_rows("en,de=a.conll,c.txt")


def test_a_tagged_file_without_a_partner_is_still_its_sentences():
    (source,) = find_sources([write("a.en", conll())], ReadOptions(), [ParallelText()])
    (block,) = read_source(source)
    assert list(block.sides[0]) == SENTENCES


# Titles


@pytest.mark.parametrize("title", ["My corpus\n", "Names\n\n", "A corpus of names\nVersion two\n"])
@pytest.mark.parametrize("row", ["{word} {tag}", "{word}\t{tag}", "{word} {pos}"])
def test_a_title_is_neither_text_nor_a_tagged_word(title, row):
    path = write("a.conll", title + conll(row))
    assert read_rows(f"en={path}") == [(sentence,) for sentence in SENTENCES]
    assert [row.words for row in tagged_rows(path)] == WORDS


# A sentence a row


def write_table(path, header, cell, delimiter=","):
    with open(path, "w", encoding="utf-8", newline="") as file:  # noqa: PTH123
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(header)
        for number, (words, tags) in enumerate(zip(WORDS, TAGS, strict=True)):
            writer.writerow([number, cell(words), cell(tags)])
    return path


def as_numpy_writes(items):
    return np.array2string(np.array(items), max_line_width=30)


@pytest.mark.parametrize("cell", [str, json.dumps, as_numpy_writes, " ".join])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_row_may_have_a_whole_sentence(name, delimiter, cell):
    rows = tagged_rows(write_table(name, ["id", "tokens", "ner_tags"], cell, delimiter))
    assert [row.words for row in rows] == WORDS
    assert [row.tags for row in rows] == TAGS


@pytest.mark.parametrize("cell", [str, json.dumps, as_numpy_writes])
def test_lists_of_words_are_sentences_to_other_tasks(cell):
    path = write_table("a.csv", ["id", "tokens", "ner_tags"], cell)
    assert read_rows(f"en={path}") == [(sentence,) for sentence in SENTENCES]


def test_a_tagger_trains_on_and_tags_rows_of_sentences(cli):
    path = write_table("a.csv", ["id", "tokens", "ner_tags"], str)
    model = xlm.train(**SPECK, task="tag", train=f"en={path}", max_update=1, savedir="run")
    assert "B-LOC" in state_of(model.path)["args"]["labels"]
    status, output, _ = cli("generate", "--checkpoint", "run", "--input", path)
    assert status == 0
    assert [len(line.split()) for line in output.splitlines()] == list(map(len, WORDS))


def test_ids_are_not_taken_for_words(cli):
    rows = [f"{number},{tag}" for number, tags in enumerate(TAGS) for tag in tags]
    path = write("a.csv", "\n".join(["sentence_id,tag", *rows]))
    status, _, errors = cli("train", "--task", "tag", "--train", path, "--dry-run")
    assert status == 2
    assert "needs tagged words" in errors


def test_a_tagger_of_plain_labels_says_that_it_has_not_learnt(cli):
    # One word has each label equally often, so no model beats giving the commonest.
    path = write("a.conll", "same NOUN\n\nsame VERB\n\n" * 20)
    flags = ["--task", "tag", "--layers", 1, "--embed-dim", 32, "--max-update", 2]
    status, _, errors = cli("train", *flags, "--train", path, "--valid", path)
    assert status == 0
    assert "has not learnt" in errors
