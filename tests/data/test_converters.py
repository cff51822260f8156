"""The formats that publishers ship."""

import gzip
import json
import sys
import tracemalloc
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xopen import zstd

import xlm
from tests.support import read_rows, write
from xlm.data.converters import for_known_labels
from xlm.data.files import read_lines
from xlm.data.formats import ReadOptions
from xlm.data.sniff import sniff_text
from xlm.data.sources import find_sources

PAIRS = [("Salt & pepper, please.", "Salz & Pfeffer, bitte."), ("Is 1 < 2?", "Stimmt 1 < 2, Jörg?")]
GERMAN = [(de,) for _, de in PAIRS]


def tmx(pairs, encoding="UTF-8"):
    units = "".join(
        f'<tu><prop type="x">no text</prop>\n<tuv xml:lang="DE-de"><seg>{escape(de)}</seg></tuv>\n'
        f'<tuv xml:lang="en"><seg><bpt i="1">&lt;b&gt;</bpt><hi>{escape(en)}</hi></seg></tuv>'
        "</tu>\n"
        for en, de in pairs
    )
    return (
        f'<?xml version="1.0" encoding="{encoding}"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n'
        f'<tmx version="1.4"><header/><body>\n{units}</body></tmx>\n'
    ).encode(encoding)


def segments(side, escaped=escape):
    return "".join(f'<seg id="{n}">{escaped(p[side])}</seg>\n' for n, p in enumerate(PAIRS, 1))


WMT = (
    f'<?xml version="1.0"?>\n<dataset id="t"><collection><doc id="a">'
    f'<src lang="en"><p>{segments(0)}</p></src><hyp lang="de">{segments(0)}</hyp>'
    f'<ref lang="de" translator="A"><p>{segments(1)}</p></ref>'
    f'<ref lang="de" translator="B"><p>{segments(0)}</p></ref></doc>'
    '<doc id="suite"><src lang="en"><seg id="1">It has no reference.</seg></src></doc>'
    "</collection></dataset>"
)
CONLLU = """# sent_id = 1
# text = Er geht zum Markt.
1	Er	er	PRON	_	_	2	nsubj	_	_
2	geht	gehen	VERB	_	Tense=Pres	0	root	_	_

1	Sie	sie	PRON	_	_	0	root	_	_
1.1	ist	sein	AUX	_	_	_	_	1:cop	_
2-3	im	_	_	_	_	_	_	_	_
2	in	in	ADP	_	_	4	case	_	_
3	dem	der	DET	_	_	4	det	_	_
4	Haus	Haus	NOUN	_	_	1	obl	_	SpaceAfter=No
5	.	.	PUNCT	_	_	1	punct	_	_
"""


def parquet(rows, name="a.parquet", **settings):
    pq.write_table(pa.Table.from_pylist(rows), name, **settings)
    return name


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16", "ISO-8859-2"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_tmx(encoding, pack):
    pairs = [*PAIRS, ("Dvořák plays.", "Dvořák spielt.")]
    path = write("piped", pack(tmx(pairs, encoding)))
    assert read_rows(f"en,de={path}") == pairs
    assert read_rows(f"de={path}") == [(de,) for _, de in pairs]
    assert find_sources([path], ReadOptions())[0].languages == ("de_DE", "en")
    with pytest.raises(xlm.DataError, match="no column for fr"):
        read_rows(f"en,fr={path}")


def test_tmx_that_spells_a_language_in_two_ways():
    merged = tmx(PAIRS).replace(b'"en"', b'"en-US"', 1)
    assert read_rows("en,de=" + write("a.tmx", merged)) == PAIRS


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ('First line<ph type="lb"/>second line', "First line second line"),
        ("One.<ph>&lt;br/&gt;</ph>(Two.)", "One. (Two.)"),
        ('One<ept i="1">&lt;/p&gt;</ept><bpt i="2">&lt;p&gt;</bpt>two', "One two"),
        ("One<ut>\\tab </ut>two", "One two"),
        ('One<ph x="1"/>two <ph x="2"/> three<ph x="3"/>.', "One two three."),
        ('<bpt i="1">&lt;b&gt;</bpt>W<ept i="1">&lt;/b&gt;</ept>or<hi>d</hi>s', "Words"),
        ("H<ph>&lt;sub&gt;</ph>2<ph>&lt;/sub&gt;</ph>O", "H2O"),
        ("Word<ph>{note <sub>A footnote.</sub>}</ph>.", "Word."),
    ],
)
def test_an_inline_code_leaves_a_space_only_between_words(written, read):
    path = write("a.tmx", tmx([*PAIRS, ("Go.", "HERE")]).replace(b"HERE", written.encode()))
    assert read_rows(f"de={path}")[-1] == (read,)


def test_a_line_break_in_wmt_xml_is_a_space():
    assert read_rows(write("a.xml", WMT.replace(", ", ",<br/>"))) == PAIRS


def test_wmt_xml_gives_the_source_and_the_first_reference():
    assert read_rows(write("wmttest.en-de.xml", WMT)) == PAIRS
    assert read_rows("de,en=wmttest.en-de.xml") == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize("escaped", [escape, str])
def test_sgm_files_pair_up_and_give_their_first_reference(escaped):
    source = f'<srcset setid="t">\n<doc docid="a">\n<p>\n{segments(0, escaped)}</p></doc></srcset>'
    documents = (f'<DOC sysid="{n}" docid="a">\n{segments(n, escaped)}</DOC>\n' for n in (1, 0))
    names = write("t-ende-src.en.sgm", source), write("t-ende-ref.de.sgm", "".join(documents))
    assert read_rows(*names) == read_rows("en,de=" + ",".join(names)) == PAIRS
    assert find_sources(names, ReadOptions(), pairs=True)[0].languages == ("en", "de")


def sgm(name, documents):
    """`documents` has each one's segment ids, by its own. A segment's text is its document's id."""
    text = ""
    for document, ids in documents.items():
        text += f'<doc docid="{document}">' if document else "<doc>"
        text += "".join(f'<seg id="{n}">{document}{n}</seg>\n' for n in ids) + "</doc>\n"
    return write(name, text)


@pytest.mark.parametrize(
    ("documents", "texts"),
    [
        ({"b": "1", "a": "21"}, "a1 a2 b1"),
        ({"b": "1", "a": "23"}, "a2 a3 b1"),
        ({"x": "12", "y": "1"}, "x1 x2 y1"),
    ],
)
def test_sgm_files_are_paired_by_id(documents, texts):
    names = sgm("t.en.sgm", {"a": "12", "b": "1"}), sgm("t.de.sgm", documents)
    assert read_rows(*names) == list(zip(["a1", "a2", "b1"], texts.split(), strict=True))


@pytest.mark.parametrize(
    ("documents", "fault"),
    [
        ({"": "121"}, "no docid in common"),
        ({"a": "12", "c": "1"}, "only one has the document 'b'"),
        ({"a": "1", "b": "12"}, "only one has the segment '2' in the document 'a'"),
        ({"a": "13", "b": "1"}, "only one has the segment '2'"),
    ],
)
def test_sgm_files_whose_ids_differ_get_a_question(documents, fault):
    with pytest.raises(xlm.DataError, match=fault):
        read_rows(sgm("t.en.sgm", {"a": "12", "b": "1"}), sgm("t.de.sgm", documents))


def test_sgm_entities_are_decoded_once():
    path = write("a.sgm", '<seg id="1">M&#228;nner &#xE4;&auml; &amp;lt; R&D; ?a&copy=2</seg>')
    assert read_rows(path) == [("Männer ää &lt; R&D; ?a&copy=2",)]


@pytest.mark.parametrize("opening", ['<seg\u00a0id="2">', 'seg id="2">', '<sg id="2">', ""])
def test_a_segment_with_a_damaged_opening_tag_is_named_by_its_line(opening):
    path = write("a.sgm", segments(1).replace('<seg id="2">', opening))
    with pytest.raises(xlm.DataError, match="line 2: a </seg> lacks its <seg>"):
        read_rows(path)


def test_scores_and_generate_see_no_tags(models, pairs, cli):
    for side, name in enumerate(("en", "de")):
        write(f"a.{name}", "\n".join(pair[side] for pair in pairs[:3]))
        write(f"b.{name}.sgm", "\n".join(f'<seg id="1">{pair[side]}</seg>' for pair in pairs[:3]))
    model, flags = models["translation"], {"metrics": ["chrf", "loss"], "beam": 1}
    plain = model.evaluate(["a.en", "a.de"], **flags)
    assert model.evaluate(["b.en.sgm", "b.de.sgm"], **flags) == plain
    command = "generate", "--checkpoint", model.path, "--beam", 1, "--input"
    assert cli(*command, "b.en.sgm") == cli(*command, "a.en")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_conllu_gives_its_sentences(ending):
    path = write("a.conllu", CONLLU.replace("\n", ending))
    assert read_rows(path) == [("Er geht zum Markt.",), ("Sie im Haus.",)]


def test_a_table_of_ten_columns_is_no_conllu():
    rows = "".join(f"{n}\t{de}" + "\t7" * 8 + "\n" for n, (de,) in enumerate(GERMAN, 1))
    assert read_rows(write("a.tsv", rows)) == GERMAN


def test_parquet():
    audio = {"bytes": b"\xff\x00", "path": "a.wav"}
    rows = [{"id": 1, "audio": audio, "translation": {"de": de, "en": en}} for en, de in PAIRS]
    assert read_rows("en,de=" + parquet(rows, row_group_size=1)) == PAIRS
    rows = [{"text": de and de.encode(), "url": "https://a.org"} for (de,) in [*GERMAN, (None,)]]
    assert read_rows(parquet(rows, "piped")) == GERMAN


def test_parquet_columns_that_are_no_text_do_no_harm():
    nanoseconds = pa.array([1, 2], pa.timestamp("ns"))
    sides = [pa.array(side) for side in zip(*PAIRS, strict=True)]
    columns = {
        "crawled": nanoseconds,
        "visits": pa.array([[1], [2]], pa.list_(pa.duration("ns"))),
        "never": pa.array([2**30, 2**30], pa.date32()),
        "translation": pa.StructArray.from_arrays(
            [*sides, pa.array([5, 6]), nanoseconds], ["en", "de", "num_bytes", "added"]
        ),
    }
    pq.write_table(pa.table(columns), "a.parquet")
    assert read_rows("en,de=a.parquet") == PAIRS


def test_parquet_class_labels_get_their_names_unless_the_model_knows_numbers():
    label = {"_type": "ClassLabel", "names": ["no", "yes"]}
    features = {"label": label, "tags": {"_type": "Sequence", "feature": label}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    rows = [{"label": 1, "tags": [0, 1]}, {"label": -1, "tags": []}]
    path = Path("a.parquet")
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), path)

    def read(known_labels):
        layout = for_known_labels(path, sniff_text(path, None), known_labels)
        return [json.loads(line) for line in read_lines(path, layout)]

    assert read([]) == [{"label": "yes", "tags": ["no", "yes"]}, {"label": None, "tags": []}]
    assert read(["0", "1"]) == rows


def test_a_parquet_row_over_the_limit_is_refused():
    path = parquet([{"text": "Go."}, {"text": "a" * 20_000_001}], compression="zstd")
    with pytest.raises(xlm.DataError, match="row 2: over 20,000,000 characters"):
        read_rows(path)


def test_an_accent_after_a_line_break_in_parquet_is_kept():
    assert read_rows(parquet([{"text": "Go\n\u0301 on."}])) == [("Go \u0301 on.",)]


def test_parquet_names_its_extra(monkeypatch):
    path = parquet([{"text": "Go."}])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(xlm.DataError, match=r"pip install '\.\[parquet\]'"):
        read_rows(path)


def test_zstd_of_several_frames():
    frames = (zstd.compress(json.dumps({"text": de}).encode() + b"\n") for (de,) in GERMAN)
    assert read_rows(write("a.jsonl.zst", b"".join(frames))) == GERMAN


@pytest.mark.parametrize("kind", ["tmx", "xml", "sgm", "parquet", "zst"])
def test_a_file_that_is_cut_short_is_refused(kind):
    with open(parquet([{"text": "Go."}]), "rb") as file:  # noqa: PTH123
        whole = {
            "tmx": tmx(PAIRS),
            "xml": WMT.encode(),
            "sgm": segments(0).encode(),
            "parquet": file.read(),
            "zst": zstd.compress(WMT.encode()),
        }[kind]
    with pytest.raises(xlm.DataError, match="cut short"):
        read_rows(write(f"b.{kind}", whole[:-12]))


def test_an_entity_never_reads_another_file():
    secret = f'<!DOCTYPE tmx [<!ENTITY x SYSTEM "{write("secret", "hidden")}">]>'
    text = tmx(PAIRS).decode().replace('<!DOCTYPE tmx SYSTEM "tmx14.dtd">', secret)
    with pytest.raises(xlm.DataError, match="not valid XML"):
        read_rows(write("a.tmx", text.replace("Salz", "&x;")))


def test_xml_is_streamed(monkeypatch, tmp_path):
    monkeypatch.setattr("xlm.data.files.CHUNK_CHARACTERS", 1 << 12)
    write("a.tmx", content := tmx(PAIRS * 2000))
    path = tmp_path / "a.tmx"
    lines = read_lines(path, sniff_text(path, None))
    next(lines)
    tracemalloc.start()
    count, peak = sum(1 for _ in lines), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3999 and peak < len(content) / 2
