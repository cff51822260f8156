"""A tagger splits raw text as its training words were split."""

import json
import unicodedata

import pytest

import xlm
from tests.support import write
from tests.tag.test_task import FLAGS, conll
from xlm.tag.raw_text import RawTextSplitter, word_shapes

TEXT = "Dr. Musa’s well-known (U.S.) firm didn't pay 3.5, see www.a.org/b... Kano."


@pytest.mark.parametrize(
    ("training", "words"),
    [
        ("", "Dr. Musa’s well-known ( U.S. ) firm didn't pay 3.5 , see www.a.org/b ... Kano ."),
        (
            "Mr. Li 's long - term plan does n't , I 'm sure ( so ) . Yes . No .",
            "Dr. Musa ’s well - known ( U.S. ) firm did n't pay 3.5 , see www.a.org/b ... Kano .",
        ),
        (
            "Mr . Li ' s long - term plan , ( so ) .",
            "Dr . Musa ’ s well - known ( U . S . ) firm didn ' t pay 3.5 , see www.a.org/b ... "
            "Kano .",
        ),
        ("Mr. Li's long-term plan, (so) it is.", TEXT),
    ],
    ids=["unknown", "treebank", "every mark", "spaces"],
)
def test_marks(training, words):
    shapes = word_shapes(training.split() * 2) if training else ()
    split = RawTextSplitter(shapes, "en", [])
    assert [TEXT[start:end] for start, end in split(TEXT)] == words.split()
    assert [words[start:end] for start, end in split(words)] == words.split()


@pytest.mark.parametrize(
    ("training", "text", "words"),
    [
        ("l' eau d' ici aujourd'hui", "L'ami d'aujourd'hui", "L' ami d' aujourd'hui"),
        ("我 去 北 京 。", "他去北京，ok。", "他 去 北 京 ， ok 。"),
        ("我 去 北京 。", "他去北京，ok。", "他 去 北京 ， ok 。"),
    ],
)
def test_other_languages(training, text, words):
    split = RawTextSplitter(word_shapes(training.split() * 2), "und", training.split())
    assert [text[start:end] for start, end in split(text)] == words.split()


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kano")
    sentences = []
    for name in ("Musa", "Adé", "Bello"):
        for place in ("Kano", "Jos"):
            words = f"{name} 's son visits {place} , they say .".split()
            tags = ["B-PER", "O", "O", "O", "B-LOC", "O", "O", "O", "O"]
            sentences.append(list(zip(words, tags, strict=True)))
    data = "en=" + conll(folder / "a.conll", sentences * 8)
    flags = FLAGS | {"max_update": 80, "lr": 0.02, "dropout": 0, "subword_dropout": 0}
    return xlm.load(xlm.train(**flags, train=data, valid=data, savedir=folder / "run").path)


def test_a_tagger_gives_offsets_in_the_text_that_it_was_given(tagger):
    text = unicodedata.normalize("NFD", " Adé's son visits Kano, they say.")
    tagged = tagger.tag(text)
    assert [text[start:end] for start, end in tagged.offsets] == tagged.words
    assert tagged.words[1:6] == ["'s", "son", "visits", "Kano", ","]
    assert tagger.tag(text, as_is=True).words == text.split()
    assert tagger.tag([text.split(), text]) == [tagger.tag(text, as_is=True), tagged]


def test_generate_gives_each_spans_characters(tagger, cli):
    path = write("a.txt", "  Musa's son visits Kano, they say.\n")
    _, output, _ = cli(
        "generate", "--checkpoint", tagger.path, "--input", path, "--format", "jsonl"
    )
    spans = [
        (span["text"], span["start_char"], span["end_char"]) for span in json.loads(output)["spans"]
    ]
    assert spans == [("Musa", 2, 6), ("Kano", 20, 24)]
