"""From paths to clean lines of text: finding, decompressing and decoding files.

Lines end at newlines only, never at U+2028, U+0085 or a form feed.
"""

import bz2
import codecs
import functools
import glob
import gzip
import hashlib
import io
import itertools
import lzma
import math
import os
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import charset_normalizer

from xlm.errors import DataError, listed, warn
from xlm.paths import failure_advice, is_model_file, is_run_file, is_run_folder, user_path
from xlm.text.tokenizer import normalise

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

if TYPE_CHECKING:
    from xlm.data.converters import Converter

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# Large corpora are packed with `zstd --long`. pzstd opens its files with a skippable frame.
_open_zstd = functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **dict.fromkeys((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), _open_zstd),
    **{b"BZh%d%s" % (n, block): bz2.open for n in range(1, 10) for block in (b"1AY&", b"\x17rE8")},
}
_TAR = (b"ustar\x0000", b"ustar  \0")
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as text or CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the file",
}
# With Windows-1250, -1254 or -1257 among them, charset-normalizer misreads a third of Western
# texts; with other scripts' code pages, it takes Polish for Arabic.
_ENCODINGS = ["cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_MAX_CHAOS = 0.5  # the largest `chaos` score: Western text is under 0.3, misread Polish over 0.8
_SAMPLE_BYTES, _LEAD_BYTES = 2560, 256
_CHUNK_BYTES = 1 << 20
LONGEST_LINE = 1_000_000  # characters, for readers that hold a whole line in memory
_CHUNK = _HEAD_BYTES = 1 << 18
_MAY_NEED_CONVERTING = re.compile(r"\APAR1|\A\s*<|^1(\t[^\t\n]*){9}", re.MULTILINE)
_CACHE_ENTRY = re.compile(r"\w+-[0-9a-f]{24}|[\w.-]+\.(lock|partial)")


def find_files(pattern: str) -> list[Path]:
    """Return the files that a path, a folder or a glob matches, in a fixed order."""
    if os.path.lexists(named := user_path(pattern)):
        files = list(_files_in(named)) if named.is_dir() else [named]
    elif matches := sorted(map(Path, glob.glob(str(named), recursive=True))):  # noqa: PTH207
        files = list(_data_among(matches))
    else:
        raise DataError(f"{pattern}: no such file or folder. Check the path.")
    if not files:
        raise DataError(f"{pattern} holds no files of data.")
    return list(dict.fromkeys(files))


def _files_in(folder: Path) -> Iterator[Path]:
    visible = (p for p in folder.glob("[!.]*") if p.name not in ("Thumbs.db", "desktop.ini"))
    return _data_among(sorted(p for p in visible if p.is_file() or not p.is_symlink()))


def _data_among(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files, and those in the folders, but not what xlm itself has written there."""
    for path in paths:
        if _CACHE_ENTRY.fullmatch(path.name) or is_run_file(path) or is_model_file(path):
            continue
        if not is_run_folder(path):
            yield from _files_in(path) if path.is_dir() else [path] * path.is_file()
        elif others := [str(each) for each in _files_in(path)]:  # perhaps a model's own output
            warn(f"not read, as they lie in a run's folder: {listed(others, 3)}")


def unpacked_name(path: Path) -> Path:
    """Drop a compression suffix: `train.en.gz` becomes `train.en`."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise DataError(f"cannot read {path}: {reason}. {failure_advice(error)}".strip()) from error


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading, decompressing it if its magic bytes call for that."""
    with reading(path):
        with path.open("rb") as file:
            head = file.read(32)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise DataError(f"{path} is not text: it is {what}.")
        opener = next((o for magic, o in _OPENERS.items() if head.startswith(magic)), None)
        with opener(path) if opener else path.open("rb") as file:
            if file.peek(265)[257:265] in _TAR:
                raise DataError(f"{path} is not text: it is a tar archive. Unpack it.")
            yield file


def content_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class TextForm:
    encoding: str
    newline: str
    note: str = ""  # set when the encoding is a guess


def text_form(path: Path, encoding: str | None) -> TextForm:
    """Detect the encoding and line endings. A BOM or valid UTF-8 overrides `encoding`."""
    return _text_form(path, encoding, _version(path))


def _version(path: Path) -> tuple[int, ...]:
    with reading(path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@functools.lru_cache(maxsize=1 << 16)
def _text_form(path: Path, named: str | None, version: tuple[int, ...]) -> TextForm:
    with open_bytes(path) as file:
        encoding, note = _encoding(path, _sample(file), named)
    return TextForm(encoding, _newline(path, encoding), note)


def _encoding(path: Path, sample: bytes, named: str | None) -> tuple[str, str]:
    """Return the encoding, and a note if it is a guess."""
    # UTF-8 is no guess: a stray byte in it is an error, not a sign of another encoding.
    valid = sample.decode("utf-8", "ignore")
    stray, accented = len(sample) - len(valid.encode()), len(re.sub("[\0-\x7f]", "", valid))
    # UTF-16 and binary files have NULs, but also many other control bytes. A log may have one.
    controls = len(re.findall("[\0-\b\x0e-\x1f]", valid))
    if stray <= accented and ("\0" not in valid or (not stray and controls < len(valid) / 20)):
        return named if named and (stray or not accented) else "utf-8", ""
    matches = charset_normalizer.from_bytes(
        sample, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    fitting = (match for match in matches if match.bom or match.chaos < _MAX_CHAOS)
    match = min(fitting, key=lambda match: match.encoding != "cp1252", default=None)
    if named and not (match and match.bom):
        return named, ""
    if not match and "\0" in valid:
        raise DataError(f"{path} is a binary file, not text. If it is text, name its --encoding.")
    encoding, note = codecs.lookup(match.encoding if match else "utf-8").name, ""
    if match and not match.bom:
        words = str(match).split()
        shown = " ".join(([word for word in words if not word.isascii()] or words)[:6])[:80]
        note = f"read as {encoding}, as in {shown!r}; if that is wrong, use --encoding"
    return encoding, note


def _sample(file: BinaryIO) -> bytes:
    """Return the bytes around the first non-ASCII one: ASCII says nothing about the encoding."""
    while (chunk := file.read(_CHUNK_BYTES)).isascii() and chunk and b"\0" not in chunk:
        pass
    first = re.search(rb"[^\x01-\x7f]", chunk)
    start = max(0, first.start() - _LEAD_BYTES) // 4 * 4 if first else 0
    rest = chunk[start:] + file.read(_SAMPLE_BYTES + 1)
    if len(rest) <= _SAMPLE_BYTES:
        return rest
    # Avoid splitting a character in any candidate encoding: cut after a space or punctuation,
    # or else before a byte that is not a UTF-8 continuation byte.
    ends = (end for end in range(_SAMPLE_BYTES, 2 * _LEAD_BYTES, -4) if rest[end - 1] < 0x30)
    others = (end for end in range(_SAMPLE_BYTES, 0, -4) if rest[end] & 0xC0 != 0x80)
    return rest[: next(itertools.chain(ends, others), _SAMPLE_BYTES)]


def _newline(path: Path, encoding: str) -> str:
    """Decode the whole file and return its line ending. A stray CR must not misalign pairs."""
    line_feeds = returns = 0
    with open_bytes(path) as file:
        try:
            for text in codecs.iterdecode(iter(lambda: file.read(_CHUNK_BYTES), b""), encoding):
                line_feeds += text.count("\n")
                returns += text.count("\r") - text.count("\r\n")
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            line = 1 + ((line_feeds + before.count("\n")) or (returns + before.count("\r")))
            raise DataError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not "
                f"{encoding.upper()}. Name the file's encoding, as in --encoding cp1250, or repair "
                "that line if the rest is sound."
            ) from None
        except UnicodeError as error:  # "utf-16" was named, but the file has no BOM
            raise DataError(f"{path}: {error}. Try --encoding {encoding}-le.") from None
    return _commoner(returns, line_feeds)


def _commoner(returns: int, line_feeds: int) -> str:
    return "\r" if returns > (10 * line_feeds if line_feeds > 1 else line_feeds) else "\n"


def head_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the first lines, to tell what a file holds. Unlike `read_lines`, it reads no more."""
    return _head(path, encoding, _version(path))[1]


def converter_of(path: Path, encoding: str | None) -> "Converter | None":
    """Return what turns a format such as Parquet or TMX into lines, if the file is in one."""
    return _head(path, encoding, _version(path))[0]


@functools.lru_cache(maxsize=8)
def _head(path: Path, named: str | None, version: object) -> tuple["Converter | None", list[str]]:
    with open_bytes(path) as file:
        data, is_cut = file.read(_HEAD_BYTES) + file.readline(LONGEST_LINE), bool(file.read(1))
    text = "PAR1"
    if not re.match(rb"PAR1[\0-\x1f]", data):
        text = normalise(
            data.decode(_encoding(path, _sample(io.BytesIO(data)), named)[0], "ignore")
        )
    text = text.replace("\r\n", "\n").removesuffix("\x1a")
    text = text.replace(_commoner(text.count("\r"), text.count("\n")), "\n")
    if _MAY_NEED_CONVERTING.search(text):
        from xlm.data.converters import find_converter

        if converter := find_converter(path, text, named):
            return converter, converter.head()
    lines = text.split("\n")
    return None, lines[:-1] if len(lines) > 1 and (is_cut or not lines[-1]) else lines


def encoding_note(path: Path, encoding: str | None) -> str:
    """Return what to tell the user if the file's encoding is a guess."""
    converter = converter_of(path, encoding)
    return converter.note() if converter else text_form(path, encoding).note


def read_text(path: Path, longest: int) -> str:
    """Read a small file with universal newlines, without its BOM or Unicode normalisation."""
    with open_bytes(path) as raw:
        text = io.TextIOWrapper(raw, text_form(path, None).encoding).read(longest)
    return text.removeprefix("\ufeff")


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield normalised text in chunks that end at a newline, or within a very long line."""
    converter = converter_of(path, encoding)
    return converter.chunks(_CHUNK) if converter else raw_chunks(path, encoding)


def raw_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    form = text_form(path, encoding)

    def clean(text: str) -> str:
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace(form.newline, "\n")
        return normalise(text)

    with open_bytes(path) as raw, io.TextIOWrapper(raw, form.encoding, newline="") as file:
        text = file.read(_CHUNK)
        while more := file.read(_CHUNK):
            cut = text.rfind(form.newline) + 1 or find_cut(text, len(text) - 1)
            yield clean(text[:cut])
            text = text[cut:] + more
        # Old DOS tools close a file with Ctrl-Z.
        if text := clean(text.removesuffix("\x1a")):
            yield text if text.endswith("\n") else text + "\n"


def find_cut(text: str, limit: int, start: int = 0) -> int:
    """Return a cut before `limit`: at a word boundary, or else not at a combining mark."""
    space = text.rfind(" ", (start + limit) // 2, limit)
    if space > 0 and (length := len(text[start:space].rstrip())):
        return start + length
    whole = (i for i in range(limit, start, -1) if not unicodedata.combining(text[i]))
    return next(whole, limit)


def read_lines(
    path: Path, encoding: str | None = None, longest: int = LONGEST_LINE
) -> Iterator[str]:
    """Yield every line, blank ones included, without its newline."""
    count, unfinished = 0, ""
    for chunk in read_chunks(path, encoding):
        lines = (unfinished + chunk).split("\n")
        if len(lines[0]) > longest:
            raise DataError(
                f"{path}, line {count + 1}: over {longest:,} characters. "
                "This file should hold one sentence or record a line."
            )
        unfinished = lines.pop()
        count += len(lines)
        yield from lines
