import bz2
import gzip
import lzma
import random
import tarfile
import unicodedata
from pathlib import Path

import pytest
from xopen import zstd

import xlm
from tests.support import read_rows, write
from xlm.data import files
from xlm.data.blocks import Findings
from xlm.data.sniff import sniff_text

LINES = ["Die Größe zählt.", "Ein Café für 3 €.", "„Schön“, sagte er."]
TEXT = "\n".join(LINES) + "\n"
FORMS = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "marks mid-file": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-16 unmarked": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "windows-1252": TEXT.encode("cp1252"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no final newline": TEXT.rstrip().encode(),
    "blank lines": TEXT.replace("\n", "\n\n \n").encode(),
    "trailing spaces": TEXT.replace("\n", "  \t\n").encode(),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "gz": gzip.compress(TEXT.encode(), mtime=0),
    "bz2": bz2.compress(TEXT.encode("utf-16")),
    "xz": lzma.compress(TEXT.encode()),
    "gz of several members": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
    "pzstd": b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstd.compress(TEXT.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(form):
    assert read_rows(write("a file ü.txt", FORMS[form])) == [(line,) for line in LINES]


@pytest.mark.parametrize("form", ["utf-8", "xz"])
def test_a_suffix_does_not_decide_the_packing(form):
    assert read_rows(write("a.txt.gz", FORMS[form])) == [(line,) for line in LINES]


def test_zstd_with_a_long_window():
    packed = bytearray(
        zstd.ZstdCompressor().compress(TEXT.encode(), zstd.ZstdCompressor.FLUSH_BLOCK)
    )
    # The frame's sixth byte gives its window: 2^(10 + 20) bytes, as `zstd --long=30` writes.
    packed[5] = 20 << 3
    last_block = b"\1\0\0"
    assert read_rows(write("a.zst", bytes(packed) + last_block)) == [(line,) for line in LINES]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_damaged_packing_is_named(compress):
    packed = compress(TEXT.encode() * 50)
    with pytest.raises(xlm.DataError, match=r"a\.txt: it is damaged or cut short"):
        read_rows(write("a.txt", packed[:12] + b"\xff" * 20 + packed[32:]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("lead", range(1, 12))
def test_a_sample_that_ends_within_a_character_misleads_no_guess(encoding, lead):
    lines = ["x" * lead, *["So good 😀"] * 400]
    path = write("a.txt", "\n".join(lines).encode(encoding))
    assert read_rows(path) == [(line,) for line in lines]


def test_a_guessed_encoding_is_said():
    findings = Findings()
    read_rows(write("a.txt", TEXT.encode("cp1252")), findings=findings)
    assert (
        "read as cp1252, as in 'Größe zählt. Café für €. „Schön“,'"
        in findings.describe("a", ["a.txt"])[0]
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела?", "cp1251"),
        ("Mały chłopiec głośno śpiewał piosenkę.", "cp1250"),
        ("Καλημέρα, τι κάνετε σήμερα;", "cp1253"),
        ("مرحبا، كيف حالك اليوم؟", "cp1256"),
        ("今天天气很好，我们去公园。", "gb18030"),
        ("오늘 날씨가 좋습니다.", "cp949"),
        ("これは日本語です。", "shift_jis"),
    ],
)
def test_other_encodings_must_be_named(text, encoding):
    path = write("a.txt", f"Title\n{text}\n".encode(encoding))
    with pytest.raises(xlm.DataError, match=r"a\.txt, line 2: byte .*--encoding"):
        read_rows(path)
    assert read_rows(path, encoding=encoding)[1] == (text,)


@pytest.mark.parametrize("named", [None, "cp1250", "cp932", "cp437", "iso8859-7"])
@pytest.mark.parametrize("text", ["Männer", "—", "Päivämäärä", "àbádòfin", "hÃ¤tte", "×", "👍🏽"])
def test_utf8_stays_utf8_however_short_or_odd(text, named):
    findings = Findings()
    assert read_rows(write("a.txt", f"{text}\n"), encoding=named, findings=findings) == [(text,)]
    assert not findings.notes


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "iso2022_jp", "utf-7"])
def test_a_named_encoding_wins_where_the_bytes_could_be_ascii(encoding):
    assert read_rows(write("a.txt", "Привет\n".encode(encoding)), encoding=encoding) == [
        ("Привет",)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("lead", range(4))
def test_the_encoding_is_found_after_much_ascii_and_wherever_the_sample_ends(
    encoding, lead, monkeypatch
):
    monkeypatch.setattr("xlm.textfile.CHUNK_BYTES", 4096)
    lines = ["plain text"] * 1000 + ["x" * (lead + 1)] + LINES * 100
    path = write("a.txt", "\n".join(lines).encode(encoding))
    assert read_rows(path) == [(line,) for line in lines]


@pytest.mark.parametrize("before", [0, 1, 100])
def test_a_bad_byte_in_utf8_is_named_by_its_line(before):
    with pytest.raises(xlm.DataError, match=f"line {3 * before + 1}: byte 0x92 is not UTF-8"):
        read_rows(write("a.txt", TEXT.encode() * before + b"It\x92s.\n" + TEXT.encode() * 100))


def test_a_stray_nul_leaves_utf8_as_it_is():
    line = "Die Männer\0 gehen über die Brücke."
    assert read_rows(write("a.txt", line)) == [(line,)]


def test_only_a_tar_archive_is_taken_for_one():
    assert read_rows(write("a.txt", "x" * 255 + " mustard\n")) == [("x" * 255 + " mustard",)]
    with tarfile.open("b.txt", "w:gz") as archive:
        archive.add("a.txt")
    with pytest.raises(xlm.DataError, match="tar archive"):
        read_rows("b.txt")


def test_two_encodings_in_one_file_are_not_guessed():
    with pytest.raises(xlm.DataError, match="line 4"):
        read_rows(write("a.txt", TEXT.encode() + TEXT.encode("cp1252")))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (b" \n\n", "holds no text"),
        (random.Random(0).randbytes(5000), "binary"),
        (bytes(5000), "binary"),
        (b"PK\x03\x04 and so on", "zip archive"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "cut short"),
    ],
)
def test_what_is_not_text_is_named(content, message):
    with pytest.raises(xlm.DataError, match=rf"a\.txt.*{message}"):
        read_rows(write("a.txt", content))


@pytest.mark.parametrize("mark", ["\u2028", "\x85", "\x0c", "\r", "\t"])
def test_odd_separators_do_not_shift_a_side(mark):
    english = write("t.en", f"one{mark}uno\ntwo\nthree\n")
    rows = read_rows(english, write("t.de", "eins\nzwei\ndrei\n"))
    assert rows == [(f"one{mark}uno", "eins"), ("two", "zwei"), ("three", "drei")]


def test_unequal_files_fail_with_both_counts():
    with pytest.raises(xlm.DataError, match=r"t\.en has 3 and t\.de has 2"):
        read_rows(write("t.en", "a\nb\nc\n"), write("t.de", "x\ny\n"))


def test_blank_lines_keep_their_place_in_aligned_files():
    rows = read_rows(write("t.en", "a\n\nc\n\n\n"), write("t.de", "x\ny\nz"))
    assert rows == [("a", "x"), ("", "y"), ("c", "z")]


@pytest.mark.parametrize("seed", range(20))
def test_chunk_borders_change_nothing(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", rng.randrange(8, 40))
    lines = ["".join(rng.choices("ab éñ😀", k=rng.randrange(90))) for _ in range(25)]
    text = rng.choice(["\n", "\r\n", "\r"]).join([*lines, "end"])
    text = unicodedata.normalize(rng.choice(["NFC", "NFD"]), text)
    path = write("a.txt", text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    layout = sniff_text(Path(path), None)
    assert list(files.read_lines(Path(path), layout)) == [*lines, "end"]
    document = "".join(side for (side,) in read_rows(path, lines="document"))
    assert document == "\n".join([*lines, "end\n"])


def test_a_line_that_must_be_held_whole_has_a_limit():
    with pytest.raises(xlm.DataError, match="line 2: over 1,000,000 characters"):
        read_rows(write("t.en", "a\n" + "word " * 300_000), write("t.de", "x\ny\n"))
