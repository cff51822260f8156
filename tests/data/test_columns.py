"""The rule that chooses a table's columns."""

import csv
import json
import random

import pytest

import xlm
from tests.support import jsonl, read_rows, write
from xlm.data.blocks import Findings

ENGLISH = [
    "The child reads {} books.",
    "We saw {} goats by the river.",
    "Bring me {} yams, please.",
]
YORUBA = ["Ọmọ náà ka ìwé {}.", "A rí ewúrẹ́ {} létí odò.", "Jọ̀wọ́ mú iṣu {} wá fún mi."]
PAIRS = [(ENGLISH[n % 3].format(n), YORUBA[n % 3].format(n)) for n in range(30)]
TEXTS = [(en,) for en, _ in PAIRS]


def table(name, header, rows):
    if name.endswith(".jsonl"):
        return jsonl(name, [dict(zip(header, row, strict=True)) for row in rows])
    with open(name, "w", encoding="utf-8", newline="") as file:  # noqa: PTH123
        csv.writer(file, delimiter="," if name.endswith(".csv") else "\t").writerows(
            [header, *rows] if header else rows
        )
    return name


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
@pytest.mark.parametrize("languages", ["", "en,yo="])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("source_file source target", lambda n, en, yo: (f"news/part-{'abc'[n % 3]}.txt", en, yo)),
        ("text translation source", lambda n, en, yo: (en, yo, "Europarl")),
        ("src_lang tgt_lang src tgt", lambda n, en, yo: ("eng_Latn", "yor_Latn", en, yo)),
        ("target_line url source_line", lambda n, en, yo: (yo, f"https://a.org/{n}", en)),
        ("sentence2 note sentence1", lambda n, en, yo: (yo, f"Checked by reader {n}.", en)),
    ],
)
def test_metadata_is_never_the_text(name, languages, header, row):
    path = table(name, header.split(), [row(n, *pair) for n, pair in enumerate(PAIRS)])
    assert read_rows(languages + path) == PAIRS


@pytest.mark.parametrize("languages", ["", "en="])
@pytest.mark.parametrize(
    "record",
    [
        lambda n, text: {"title": f"The story of day {n}", "raw_content": text},
        lambda n, text: {"content_type": "news", "article": text},
        lambda n, text: {"source": "cnn", "story": text, "email": f"{'abc'[n % 3] * n}x@a.org"},
        lambda n, text: {
            "content": text,
            "warc_headers": {"content-type": "text/plain", "warc-record-id": f"<urn:uuid:{n}>"},
            "metadata": {"identification": {"label": "en", "prob": 0.9}, "annotation": None},
        },
    ],
)
def test_the_one_text_among_metadata(languages, record):
    path = jsonl("a.jsonl", [record(n, text) for n, (text,) in enumerate(TEXTS)])
    assert read_rows(languages + path) == TEXTS


@pytest.mark.parametrize("languages", ["yo,en", "yor,eng", "yor_Latn,eng_Latn", "Yoruba,English"])
@pytest.mark.parametrize(
    "header",
    [
        "en|yor", "eng_Latn|yor_Latn", "Eng|Yor", "English|Yorùbá", "en-GB|yo-NG", "Anglais|Yoruba",
        "sentence_eng_Latn|sentence_yor_Latn", "English|Èdè wa", "en_caption|yo_caption",
    ],
)  # fmt: skip
@pytest.mark.parametrize("name", ["a.tsv", "a.jsonl"])
def test_any_spelling_of_a_language_finds_its_column(languages, header, name):
    path = table(name, header.split("|"), PAIRS)
    assert read_rows(f"{languages}={path}") == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize(
    ("languages", "header"),
    [("es,bzd", "Bribri|Spanish"), ("en,sw", "swh_Latn|eng"), ("pt_PT,pt_BR", "pt-BR|pt-PT"),
     ("zh_Hant,zh_Hans", "zho_Hans|zho_Hant"), ("aym,qu", "quy|ayr"), ("hch,tar", "tar|hch")],
)  # fmt: skip
def test_small_languages_scripts_and_regions(languages, header):
    path = table("a.tsv", header.split("|"), PAIRS)
    assert read_rows(f"{languages}={path}") == [pair[::-1] for pair in PAIRS]


def test_columns_of_codes_are_no_text_and_tell_the_direction():
    path = table("a.tsv", None, [("eng", "yor", *pair) for pair in PAIRS])
    assert read_rows(f"eng,yor={path}") == PAIRS
    assert read_rows(f"yo,en={path}") == [pair[::-1] for pair in PAIRS]
    write(path, "eng\tyor\tGo away now.\tLọ kúrò.\nyor\teng\tWá síbí.\tCome here now.\n" * 3)
    with pytest.raises(xlm.DataError, match="several directions"):
        read_rows(f"en,yo={path}")


@pytest.mark.parametrize("header", [None, ("first", "second", "third")])
def test_a_real_choice_is_a_question_with_a_sample_row(header):
    rows = [(en, f"Reader {n} has checked this.", yo) for n, (en, yo) in enumerate(PAIRS)]
    path = table("a.jsonl" if header else "a.tsv", header, rows)
    with pytest.raises(xlm.DataError, match=r"(?s)--columns.*1.*0 books.*2.*Reader 0.*3.*ìwé 0"):
        read_rows(f"en,yo={path}")
    assert read_rows(f"en,yo={path}", columns=("1", "3")) == PAIRS


def test_a_header_of_other_languages_is_a_question():
    with pytest.raises(xlm.DataError, match="no column for aym"):
        read_rows("es,aym=" + table("a.tsv", ("bzd", "es"), PAIRS))


def rows_of(row):
    return [row(n, *pair) for n, pair in enumerate(PAIRS)]


@pytest.mark.parametrize(
    ("languages", "header", "row"),
    [
        ("", "source target text", lambda n, en, yo: (en, yo, f"Translate: {en} {yo}")),
        ("", "text input output", lambda n, en, yo: (f"Translate: {en} {yo}", en, yo)),
        ("", "reference source target", lambda n, en, yo: (f"See page {n} here.", en, yo)),
        ("", "Source Transcription Translation", lambda n, en, yo: (f"Tape {n}", en, yo)),
        ("", "Source English Translation", lambda n, en, yo: (f"Tape {n}", en, yo)),
        ("en,yo=", "Source Yoruba Translation", lambda n, en, yo: (f"Tape {n}", yo, en)),
        ("en,yo=", "", lambda n, en, yo: (f"Song of Songs 1:{n}", en, yo)),
        ("en,id=", "id english indonesian", lambda n, en, yo: (f"talk {n}", en, yo)),
        ("en,yo=", "0 1", lambda n, en, yo: (en, yo)),
        ("en,zh=", "中文 英语", lambda n, en, yo: (yo, en)),
        ("es,tar=", "Tarahumara Other", lambda n, en, yo: (yo, en)),
        ("en,grc=", "Greek English", lambda n, en, yo: (yo, en)),
        ("en,gaa=", "Ga English", lambda n, en, yo: (yo, en)),
        ("en,fil=", "Tagalog English", lambda n, en, yo: (yo, en)),
        ("en,yo=", "", lambda n, en, yo: (*("en", "yo")[:: 1 if n else -1], en, yo)),
    ],
)
def test_tables_as_publishers_and_fieldworkers_lay_them_out(languages, header, row):
    assert read_rows(languages + table("a.tsv", header.split(), rows_of(row))) == PAIRS


def test_sentences_with_their_authors_are_no_pairs():
    rows = rows_of(lambda n, en, _: (n, "eng", en, "abcdefghij"[n % 10] * (3 + n // 10), "2020-01"))
    assert read_rows(table("a.tsv", None, rows)) == TEXTS


WORDS = [(f"{a}{b}t", f"/{a}{b}t/") for a in "bcdfg" for b in "aeiou"]


@pytest.mark.parametrize(
    ("languages", "header", "rows"),
    [
        ("", None, WORDS),
        ("", ("source", "target", "id"), [(b, b + "1", n) for n, (_, b) in enumerate(WORDS)]),
        ("es,bzd=", ("es", "bzd", "notes"), [(a, f"{a}1", f"Said by {a} too.") for a, _ in WORDS]),
    ],
)
def test_words_may_look_like_ids(languages, header, rows):
    assert read_rows(languages + table("a.tsv", header, rows)) == [row[:2] for row in rows]


def test_a_word_list_with_running_ids_is_one_text():
    rows = [(f"w{n}", word) for n, (word, _) in enumerate(WORDS)]
    assert read_rows(table("a.tsv", None, rows)) == [row[1:] for row in rows]


def test_a_first_pair_of_short_words_is_no_header():
    assert read_rows("en,de=" + table("a.tsv", None, [("no", "nein"), *PAIRS]))[0] == ("no", "nein")


def test_quoted_cells_with_spaces_between_them():
    path = write("a.csv", "".join(f'"{en}", "{yo}"\n' for en, yo in PAIRS))
    assert read_rows(path) == PAIRS


def test_a_column_that_marks_the_direction_is_followed():
    path = table("a.tsv", None, [("en-yo", *pair) for pair in PAIRS])
    assert read_rows(f"en,yo={path}") == PAIRS
    assert read_rows(f"yo,en={path}") == [pair[::-1] for pair in PAIRS]


def test_columns_that_contradict_the_languages_are_a_question():
    path = table("a.tsv", ("en", "yo"), PAIRS)
    with pytest.raises(xlm.DataError, match="calls a column en, but --columns would read it as yo"):
        read_rows(f"en,yo={path}", columns=("yo", "en"))
    assert read_rows(f"en,yo={path}", columns=("2", "1")) == [pair[::-1] for pair in PAIRS]
    assert read_rows(path, columns=("English", "Yoruba")) == PAIRS


def test_the_source_beside_another_language():
    assert read_rows("en=" + table("a.jsonl", ("source", "yo"), PAIRS)) == TEXTS


def test_a_csv_is_a_table_under_any_name():
    rows = "".join(f'{n},"{text}"\n' for n, (text,) in enumerate(TEXTS))
    assert read_rows("en=" + write("a.txt", "id,text\n" + rows), pairs=False) == TEXTS


def test_text_in_lists_is_not_passed_over_in_silence():
    turns = [{"role": "user", "content": en} for en, _ in PAIRS]
    path = jsonl("a.jsonl", [{"topic": word, "messages": turns} for word, _ in WORDS])
    with pytest.raises(xlm.DataError, match="list messages, which only --template"):
        read_rows(path)
    findings = Findings()
    path = jsonl("b.jsonl", [{"text": text, "messages": turns} for (text,) in TEXTS])
    assert read_rows(path, findings=findings) == TEXTS and "--template" in findings.notes[-1][1]


METADATA = {
    "id": lambda rng, n: n,
    "uuid": lambda rng, n: f"{rng.getrandbits(64):x}-{n}",
    "source_file": lambda rng, n: f"raw/{''.join(rng.choices('abcdef', k=5))}.txt",
    "target_url": lambda rng, n: f"https://example.org/{n}",
    "domain": lambda rng, n: rng.choice(["news", "Bible", "talks"]),
    "corpus": lambda rng, n: "Global Voices news stories",
    "score": lambda rng, n: f"{rng.random():.3f}",
    "date": lambda rng, n: f"2021-03-{n + 1:02}T10:00:00Z",
    "translator": lambda rng, n: "".join(rng.choices("abdeio", k=6)).title(),
    "text_type": lambda rng, n: rng.choice(["spoken", "written"]),
    "en_notes": lambda rng, n: f"The word {n} may be wrong.",
    "comment": lambda rng, n: f"Reader {n} has checked this.",
    "empty": lambda rng, n: "",
}
NAMES = {
    "exact": [
        ("en", "yo"),
        ("eng_Latn", "yor_Latn"),
        ("source", "target"),
        ("text", "translation"),
    ],
    "loose": [("en_line", "yo_line"), ("source_line", "target_line")],
}


@pytest.mark.parametrize("seed", range(120))
def test_any_order_with_any_metadata_gives_the_same_pairs_or_a_question(seed):
    rng = random.Random(seed)
    naming = rng.choice([*NAMES, "none"])
    extra = rng.sample(sorted(METADATA), rng.randrange(5))
    header = [*rng.choice(NAMES.get(naming, [("a", "b")])), *extra]
    rows = [[*p, *(METADATA[name](rng, n) for name in extra)] for n, p in enumerate(PAIRS)]
    order = rng.sample(range(len(header)), len(header))
    if naming == "none" and order.index(0) > order.index(1):  # nothing else tells the direction
        order.reverse()
    header, *rows = ([row[column] for column in order] for row in (header, *rows))
    name = rng.choice(["a.csv", "a.tsv", "a.jsonl"][: 2 + (naming != "none")])
    path = table(name, None if naming == "none" else header, rows)
    try:
        assert read_rows(f"en,yo={path}") == PAIRS
    except xlm.DataError as error:
        assert "--columns" in str(error)
        assert naming != "exact" and {"en_notes", "comment"} & {*extra}, "it need not have asked"


@pytest.mark.parametrize("header", [[], ["text"]])
@pytest.mark.parametrize("mark", ";,")
def test_punctuation_in_every_row_makes_no_columns(header, mark):
    lines = [f"It rained on day {n}{mark} we stayed in." for n in range(9)]
    path = write("a.csv", "\n".join(header + lines))
    assert read_rows(path) == read_rows(f"en={path}") == [(line,) for line in lines]


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
@pytest.mark.parametrize("pair", [("Text", "Text"), ("English", "Englisch")])
@pytest.mark.parametrize("place", [0, 2])
def test_a_pair_of_words_that_could_be_names_is_no_header(name, pair, place):
    rows = [("Open", "Öffnen"), ("Save", "Speichern"), ("Close", "Schließen"), ("Help", "Hilfe")]
    rows.insert(place, pair)
    assert read_rows("en,de=" + table(name, None, rows)) == rows


def test_a_very_long_cell():
    rows = [*PAIRS, ("word, " * 25_000 + "end.", "Ó tán.")]
    assert read_rows("en,yo=" + table("a.csv", None, rows)) == rows


@pytest.mark.parametrize("missing", ["__NULL__", "\\N", None, float("nan")])
def test_a_missing_translation_is_dropped_and_counted(missing):
    rows, findings = [*PAIRS, *((en, missing) for en, _ in PAIRS)], Findings()
    path = table("a.tsv" if isinstance(missing, str) else "a.jsonl", ("en", "yo"), rows)
    assert read_rows(f"en,yo={path}", findings=findings) == PAIRS
    assert findings.dropped == {"with a missing value": 30}


def test_a_first_record_without_its_source_does_not_turn_the_pair():
    records = [{"yo": "Wá."}, *({"en": en, "yo": yo} for en, yo in PAIRS)]
    assert read_rows(jsonl("a.jsonl", records)) == PAIRS


def test_a_missing_side_of_many_leaves_the_others():
    path = table("a.tsv", ("en", "yo", "ha"), [(*pair, "__NULL__") for pair in PAIRS])
    assert read_rows(f"en,yo,ha={path}") == [(*pair, "") for pair in PAIRS]
    assert read_rows("en,yo=" + write("a", "Go.\nCome.") + "," + write("b", "__NULL__\nWá.")) == [
        ("Come.", "Wá.")
    ]


def test_the_first_row_is_shown_as_it_was_read(train, cli, caplog):
    path = table("a.tsv", ("yor", "eng"), [pair[::-1] for pair in PAIRS])
    shown = f"first row: en {PAIRS[0][0]!r}, yo {PAIRS[0][1]!r}"
    assert shown in cli("check", f"en,yo={path}")[1]
    assert shown in "".join(json.loads(cli("check", f"en,yo={path}", "--json")[1])["notes"])
    with caplog.at_level("INFO"):
        train(train=f"en,yo={path}", max_update=1)
    assert shown in caplog.text


@pytest.mark.parametrize("name", ["labels", "polarity", "gender"])
def test_a_word_that_begins_with_a_rare_language_does_not_name_it(name, pairs):
    lines = [f"{en}\t{'ab'[number % 2] * 4} and others" for number, (en, _) in enumerate(pairs)]
    path = write("table.tsv", "\n".join([f"text\t{name}", *lines]))
    assert read_rows(path, pairs=False) == [(en,) for en, _ in pairs]
