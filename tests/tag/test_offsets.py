"""Spans of characters, as annotation tools export them."""

import json
import unicodedata

import pytest

import xlm
from tests.support import write
from tests.tag.test_files import read, source_of
from xlm.data.blocks import Findings
from xlm.data.reader import read_source
from xlm.data.tagged.offsets import find_words

TEXTS = [
    ("Nothing here.", []),
    ("Musa Bello visits Kano, they say.", [(0, 10, "PER"), (18, 22, "LOC")]),
]
EXPECTED = [
    (["Nothing", "here", "."], ["O", "O", "O"]),
    (
        ["Musa", "Bello", "visits", "Kano", ",", "they", "say", "."],
        ["B-PER", "I-PER", "O", "B-LOC", "O", "O", "O", "O"],
    ),
]


def objects(spans, start="start", end="end"):
    return [{start: first, end: last, "label": label} for first, last, label in spans]


def label_studio_values(text, spans):
    return [{"start": a, "end": b, "text": text[a:b], "labels": [label]} for a, b, label in spans]


def label_studio(text, spans):
    results = [{"type": "labels", "value": value} for value in label_studio_values(text, spans)]
    results.append({"type": "relation", "from_id": "a", "to_id": "b"})
    annotations = [{"was_cancelled": True, "result": []}, {"result": results}]
    return {"id": 1, "annotations": annotations, "data": {"text": text}}


def label_studio_min(text, spans):
    record = {"ner": text, "id": 1, "annotator": 1}
    return record | {"label": label_studio_values(text, spans)} if spans else record


def prodigy(text, spans):
    tokens = [{"text": text, "start": 0, "end": len(text), "id": 0}]
    return {"text": text, "tokens": tokens, "spans": objects(spans), "answer": "accept"}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def doccano(*texts):
    return write("a.jsonl", lines({"text": text, "label": spans} for text, spans in texts))


@pytest.mark.parametrize("dump", [lines, json.dumps, lambda records: json.dumps(records, indent=1)])
@pytest.mark.parametrize(
    "record",
    [
        lambda text, spans: {"id": 1, "text": text, "label": spans, "Comments": []},
        lambda text, spans: {"data": text, "labels": spans},
        lambda text, spans: {
            "text": text,
            "entities": objects(spans, "start_offset", "end_offset"),
        },
        lambda text, spans: [text, {"entities": spans}],
        lambda text, spans: {
            "text": text,
            "ents": objects(spans),
            "sents": [{"start": 0, "end": 9}],
        },
        lambda text, spans: {"text": text, "spans": {"sc": objects(spans)}},
        prodigy,
        label_studio,
        label_studio_min,
    ],
)
def test_every_tools_export_reads_alike(record, dump):
    assert read(write("a.json", dump([record(*text) for text in TEXTS]))) == EXPECTED


def tagged(text, *spans):
    ((words, tags),) = read(doccano((text, spans)))
    return " ".join(
        word if tag == "O" else f"{word}/{tag}" for word, tag in zip(words, tags, strict=True)
    )


def test_a_span_may_end_within_a_word_or_take_a_space_with_it():
    assert tagged("waseThekwini uSipho", (4, 12, "LOC")) == "wase Thekwini/B-LOC uSipho"
    assert tagged("in Kano today", (2, 8, "a place")) == "in Kano/B-a_place today"


def test_an_unspaced_script_is_tagged_by_its_characters():
    assert tagged("李明去北京。", (0, 2, "P"), (3, 5, "L")) == "李/B-P 明/I-P 去 北/B-L 京/I-L 。"


@pytest.mark.parametrize(
    "length",
    [
        len,
        lambda text: len(text.encode("utf-16-le")) // 2,
        lambda text: len(text.encode()),
        lambda text: len(unicodedata.normalize("NFC", text)),
        lambda text: len(text.replace("\r\n", "\n")),
    ],
)
def test_offsets_are_read_as_their_tool_counted_them(length):
    before = unicodedata.normalize("NFD", "😀😀 Adé\r\nlo sí ")
    name = unicodedata.normalize("NFD", "Ìbàdàn")
    span = (length(before), length(before + name), "LOC")
    assert tagged(before + name + " today", span) == "😀 😀 Adé lo sí Ìbàdàn/B-LOC today"


def test_the_longest_of_overlapping_spans_is_kept_and_the_others_are_counted():
    spans = [(8, 12, "LOC"), (0, 12, "ORG"), (0, 12, "ORG"), (8, 17, "MISC")]
    assert tagged("Bank of Kano fell", *spans) == "Bank/B-ORG of/I-ORG Kano/I-ORG fell"
    findings = Findings()
    list(read_source(source_of("a.jsonl"), findings))
    assert findings.dropped == {"spans that overlap a longer one": 2}


def test_a_text_that_nobody_has_accepted_is_no_example_of_having_no_names():
    records = [prodigy(*text) for text in TEXTS] + [prodigy(*TEXTS[1]) | {"answer": "reject"}]
    assert read(write("a.jsonl", lines(records))) == EXPECTED
    tasks = [label_studio(*text) for text in TEXTS] + [{"data": {"text": "Ada"}, "annotations": []}]
    assert read(write("a.json", json.dumps(tasks))) == EXPECTED


def test_offsets_that_do_not_fit_are_left_out_and_many_are_refused():
    misfit = ("Kano", [(0, 9, "LOC")])
    assert read(doccano(*TEXTS * 2, misfit)) == EXPECTED * 2
    with pytest.raises(xlm.DataError, match=r"line 3 .offsets that do not fit"):
        read(doccano(*TEXTS, *[misfit] * 20))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Ọ̀yọ́ paid €1,000.50 (Kano-based).", "Ọ̀yọ́ paid € 1,000.50 ( Kano - based ) ."),
        ("हिन्दी में\u200b ที่นี่ iPhone手机", "हिन्दी में ที่ นี่ iPhone 手 机"),
        ("a\xa0b 👍🏽", "a b 👍🏽"),
    ],
)
def test_words_keep_their_marks(text, words):
    assert [text[start:end] for start, end in find_words(text)] == words.split()
