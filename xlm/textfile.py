"""From bytes to text: opening, decompressing and decoding a file that a user wrote."""

import codecs
import functools
import hashlib
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import charset_normalizer
from xopen import xopen

from xlm.errors import DataError, XLMError
from xlm.paths import failure_advice

# Files that people mistake for text, by their first bytes.
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a document. Unpack it, or save it as text",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as text or CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the file",
}
_TAR_HEADER = re.compile(rb".{257}ustar(\x0000|  \0)", re.DOTALL)
# pzstd opens its files with a skippable frame, which xopen does not know for zstd.
_PZSTD_MAGIC = b"\x50\x2a\x4d\x18"

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# With Windows-1250, -1254 or -1257 among these, charset-normalizer misreads a third of Western
# texts. With other scripts' code pages, it takes Polish for Arabic.
_GUESSED_ENCODINGS = ["cp1252", "utf_16_le", "utf_16_be"]
# charset-normalizer's `chaos` is under 0.3 for Western text, and over 0.8 for misread Polish.
_MAX_CHAOS = 0.5
# charset-normalizer looks at 5 steps of 512 bytes, so a larger sample would tell it no more.
_SAMPLE_BYTES = 2560
# The sample begins this far before the first byte that is not ASCII, to hold its whole word.
_LEAD_BYTES = 256
# Large enough that Python's overhead for each read is nothing.
CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class TextForm:
    """How a file's bytes become lines."""

    encoding: str
    newline: str
    note: str = ""  # what to tell the user, if the encoding is a guess


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failed read into a DataError about `path`."""
    try:
        yield
    except OSError as error:
        if not error.strerror:  # it comes from a library, not from the system
            raise _damaged(path, error) from error
        message = f"cannot read {path}: {error.strerror}. {failure_advice(error)}"
        raise DataError(message.strip()) from error


def _damaged(path: Path, error: Exception) -> DataError:
    return DataError(f"cannot read {path}: it is damaged or cut short ({error}).")


def refuse_other_than_text(path: Path, start: bytes) -> None:
    for magic, description in _NOT_TEXT.items():
        if start.startswith(magic):
            raise DataError(f"{path} is not text: it is {description}.")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading. Its content, not its name, says whether to decompress it."""
    with (
        reading(path),
        path.open("rb", buffering=0) as named,
        # xopen would trust the suffix, so it gets a file whose name is only a descriptor.
        open(named.fileno(), "rb", closefd=False) as raw,
    ):
        head = raw.peek()
        refuse_other_than_text(path, head)
        compression = "zst" if head.startswith(_PZSTD_MAGIC) else None
        with xopen(raw, "rb", threads=0, format=compression) as file:
            try:
                if _TAR_HEADER.match(file.peek(512)):  # type: ignore[attr-defined]
                    raise DataError(f"{path} is not text: it is a tar archive. Unpack it.")
                yield file
            except (XLMError, OSError, MemoryError):
                raise
            except Exception as error:
                # The decompressors that xopen chooses among share no class of error.
                if file is raw:
                    raise
                raise _damaged(path, error) from error


def read_text(path: Path, longest: int) -> str:
    """Read a small file with universal newlines, without its BOM or Unicode normalisation."""
    form = text_form(path, None)
    with open_bytes(path) as raw:
        text = io.TextIOWrapper(raw, form.encoding).read(longest)
    return text.removeprefix("\ufeff")


def content_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_version(path: Path) -> tuple[int, ...]:
    """Return a key that changes with the file, for remembering what was found out about it."""
    with reading(path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def text_form(path: Path, named_encoding: str | None) -> TextForm:
    """Find a file's encoding and line ending, and check that all of it decodes."""
    return _text_form(path, named_encoding, file_version(path))


# It takes a pass over the file, and a corpus may have thousands of files.
@functools.lru_cache(maxsize=1 << 16)
def _text_form(path: Path, named_encoding: str | None, version: object) -> TextForm:
    with open_bytes(path) as file:
        encoding, note = guess_encoding(path, file, named_encoding)
    return TextForm(encoding, _find_newline(path, encoding), note)


def guess_encoding(path: Path, file: BinaryIO, named_encoding: str | None) -> tuple[str, str]:
    """Return the encoding, and a note if it is a guess. A BOM or valid UTF-8 beats the name."""
    sample = _telling_sample(file)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if sample.startswith(mark):
            return encoding, ""

    # The end of a full sample may split a character, which is no fault of the file.
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    text = decoder.decode(sample, final=len(sample) < _SAMPLE_BYTES)
    stray_bytes = len(re.findall("[\udc80-\udcff]", text))
    multibyte_characters = len(re.findall("[^\0-\x7f]", text)) - stray_bytes
    is_wide = _is_wide_or_binary(text, stray_bytes)
    if multibyte_characters and not stray_bytes and not is_wide:
        return "utf-8", ""
    if named_encoding:
        return named_encoding, ""
    # A stray byte in UTF-8 is an error to report, not a sign of another encoding.
    if stray_bytes <= multibyte_characters and not is_wide:
        return "utf-8", ""

    if is_wide:
        sample = _without_half_pair(sample)
    matches = charset_normalizer.from_bytes(
        sample, threshold=math.inf, cp_isolation=_GUESSED_ENCODINGS, preemptive_behaviour=False
    )
    # Nearly any bytes decode as UTF-16, so Windows-1252 is asked first.
    for match in sorted(matches, key=lambda match: match.encoding != "cp1252"):
        if match.chaos < _MAX_CHAOS:
            encoding = codecs.lookup(match.encoding).name
            return encoding, _guess_note(encoding, str(match))
    if "\0" in text:
        raise DataError(f"{path} is a binary file, not text. If it is text, name its --encoding.")
    return "utf-8", ""  # decoding it will name the first byte that does not fit


def _telling_sample(file: BinaryIO) -> bytes:
    """Return the bytes around the first that is not ASCII, since ASCII fits every encoding."""
    chunk = file.read(CHUNK_BYTES)
    while chunk and chunk.isascii() and b"\0" not in chunk:
        chunk = file.read(CHUNK_BYTES)
    first = re.search(rb"[^\x01-\x7f]", chunk)
    if not first:
        return b""
    start = max(0, first.start() - _LEAD_BYTES)
    start -= start % 4  # so that the units of UTF-16 stay whole
    return (chunk[start:] + file.read(_SAMPLE_BYTES))[:_SAMPLE_BYTES]


def _is_wide_or_binary(text: str, stray_bytes: int) -> bool:
    """Whether NULs come with other signs of UTF-16 or of binary data. A log may have a lone one."""
    if "\0" not in text:
        return False
    control_characters = len(re.findall("[\0-\b\x0e-\x1f]", text))
    return stray_bytes > 0 or control_characters >= len(text) / 20


def _without_half_pair(sample: bytes) -> bytes:
    """Drop what may be the first half of a surrogate pair, in either byte order of UTF-16."""
    while any(0xD8 <= byte <= 0xDB for byte in sample[-2:]):
        sample = sample[:-2]
    return sample


def _guess_note(encoding: str, text: str) -> str:
    """Show a few words with accents, by which the user can tell a wrong guess."""
    words = text.split()
    accented_words = [word for word in words if not word.isascii()]
    shown = " ".join((accented_words or words)[:6])[:80]
    return f"read as {encoding}, as in {shown!r}; if that is wrong, use --encoding"


def _find_newline(path: Path, encoding: str) -> str:
    """Decode the whole file, and return its line ending."""
    line_feeds = 0
    returns = 0
    with open_bytes(path) as file:
        chunks = iter(functools.partial(file.read, CHUNK_BYTES), b"")
        try:
            for text in codecs.iterdecode(chunks, encoding):
                line_feeds += text.count("\n")
                returns += text.count("\r") - text.count("\r\n")
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            line_feeds += before.count("\n")
            returns += before.count("\r")
            line = 1 + (line_feeds or returns)
            raise DataError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not "
                f"{encoding.upper()}. Name the file's encoding, as in --encoding cp1250, or repair "
                "that line if the rest is sound. cp1250 is Central European, cp1251 Cyrillic, "
                "cp1253 Greek, cp1255 Hebrew, cp1256 Arabic, cp874 Thai and gb18030 Chinese."
            ) from None
        except UnicodeError as error:  # "utf-16" was named, but the file has no BOM
            raise DataError(f"{path}: {error}. Try --encoding {encoding}-le.") from None
    return choose_newline(returns, line_feeds)


def choose_newline(returns: int, line_feeds: int) -> str:
    """Take CR for the line ending only if it clearly is: a stray one must not misalign pairs."""
    # A file of CR lines may have got one LF at its end, or a few inside its cells.
    most_stray_returns = line_feeds if line_feeds <= 1 else 10 * line_feeds
    return "\r" if returns > most_stray_returns else "\n"
