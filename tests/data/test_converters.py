"""The formats that publishers ship."""

import gzip
import json
import sys
import tracemalloc
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xopen import zstd

import xlm
from tests.support import read_rows, write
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
