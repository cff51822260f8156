"""Finding out how a file spells its characters and ends its lines, before any of it is used."""

import codecs
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xlm.data.files import open_bytes, reading
from xlm.errors import DataError

_CHUNK_BYTES = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a]")
# Text in another one-byte encoding also decodes as Windows-1252, but to no Western alphabet.
_WESTERN_ALPHABETS = (
    "äöüßé", "àâæçéèêëîïôœùûüÿ", "áéíóúüñºª", "áâãàçéêíóôõúüºª", "àèéìíîòóùú", "åäöæøéšžõü",
    "áðéíóúýþæöø", "àçéèíïóòúü", "áéíóúèëïöü",
)  # fmt: skip
_SYMBOL_IN_WORD = re.compile(r"[a-z][¹³¿¡£¥¯¼¾±¶][a-z]")


@dataclass(frozen=True)
class TextForm:
    encoding: str
    newline: str
    note: str = ""  # set when the encoding is a guess


class _Undecodable(Exception):
    def __init__(self, line: int, byte: int) -> None:
        self.line, self.byte = line, byte


def detect_form(path: Path, encoding: str | None) -> TextForm:
    """Check the whole file. `encoding` is for files that are not marked or valid Unicode."""
    with reading(path):
        status = path.stat()
    return _detect_form(path, encoding, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=4096)
def _detect_form(path: Path, named: str | None, version: tuple[int, ...]) -> TextForm:
    with open_bytes(path) as file:
        head = file.read(1 << 16)
    marked = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    # Escape-based and wide encodings can pass for UTF-8, so naming one of them settles it.
    named_first = named if named and re.search("16|32|2022|7", codecs.lookup(named).name) else None
    first = marked or named_first or _unmarked_utf16(head) or "utf-8"
    sample = head.decode(first, "replace")
    if len(_CONTROLS.findall(sample)) > len(sample) / 50 + 1 or head[257:262] == b"ustar":
        raise DataError(
            f"{path} is a binary file or an archive, not text. If it is UTF-16 without a "
            "byte-order mark, add --encoding utf-16-le."
        )
    try:
        return TextForm(first, _newline(path, first))
    except _Undecodable as error:
        failure, tried = error, first
    if first == "utf-8" and not marked:
        try:
            if named:
                return TextForm(named, _newline(path, named))
            if example := _western_example(path):
                note = f"read as Windows-1252, as in {example!r}; if that is wrong, use --encoding"
                return TextForm("cp1252", _newline(path, "cp1252"), note)
        except _Undecodable as error:
            if named:
                failure, tried = error, named
    raise DataError(
        f"{path}, line {failure.line}: byte 0x{failure.byte:02X} is not {tried.upper()}. Name the "
        "file's encoding, as in --encoding cp1250, or repair that line if the rest is sound."
    )


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 40 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    feeds = returns = 0
    with open_bytes(path) as file:
        while True:
            chunk = file.read(_CHUNK_BYTES)
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeDecodeError as error:
                before = error.object[: error.start].decode(encoding, "replace")
                line = (feeds + before.count("\n")) or (returns + before.count("\r"))
                raise _Undecodable(line + 1, error.object[error.start]) from None
            except UnicodeError:  # UTF-16 that lacks the mark which its name promises
                raise _Undecodable(1, chunk[0]) from None
            if not chunk:
                return
            feeds, returns = feeds + text.count("\n"), returns + text.count("\r")
            yield text


def _newline(path: Path, encoding: str) -> str:
    """CR ends lines only where it does so throughout: a stray one must not shift a pair."""
    feeds = returns = 0
    for text in _decoded(path, encoding):
        feeds += text.count("\n")
        returns += text.count("\r") - text.count("\r\n")
    return "\r" if returns > (10 * feeds if feeds > 1 else feeds) else "\n"


def _western_example(path: Path) -> str | None:
    """A word that shows the file read as Windows-1252, if that is what it appears to be."""
    sample = ""
    accented = 0
    for text in _decoded(path, "cp1252"):
        if text.isascii():
            continue
        as_utf8 = text.encode("cp1252").decode("utf-8", "replace")
        broken = as_utf8.count("\ufffd")
        if len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - broken > broken / 100:
            return None  # partly UTF-8: two encodings in one file
        if accented < 1000:
            sample += text
            accented += broken
    letters = [c for c in sample.lower() if not c.isascii() and c.isalpha()]
    fit = max(sum(c in alphabet for c in letters) for alphabet in _WESTERN_ALPHABETS)
    only_loanwords = len(letters) < len(sample) / 500
    dense = len(letters) > 0.3 * sum(map(str.isalpha, sample))
    odd_symbols = len(_SYMBOL_IN_WORD.findall(sample)) > len(letters) / 50
    if dense or odd_symbols or (fit < 0.97 * len(letters) and not only_loanwords):
        return None
    example = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", sample)
    return example and example.group()
