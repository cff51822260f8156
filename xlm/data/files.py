"""From paths to clean lines of text: finding, decompressing and decoding files.

Lines end at newlines only, never at U+2028, U+0085 or a form feed.
"""

import functools
import glob
import hashlib
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from xlm.errors import DataError, listed, warn
from xlm.paths import is_model_file, is_run_file, is_run_folder, user_path
from xlm.text.tokenizer import normalise
from xlm.textfile import (
    choose_newline,
    file_version,
    guess_encoding,
    open_bytes,
    reading,
    text_form,
)

if TYPE_CHECKING:
    from xlm.data.converters import Converter

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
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


def content_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def head_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the first lines, to tell what a file holds. Unlike `read_lines`, it reads no more."""
    return _head(path, encoding, file_version(path))[1]


def converter_of(path: Path, encoding: str | None) -> "Converter | None":
    """Return what turns a format such as Parquet or TMX into lines, if the file is in one."""
    return _head(path, encoding, file_version(path))[0]


@functools.lru_cache(maxsize=8)
def _head(path: Path, named: str | None, version: object) -> tuple["Converter | None", list[str]]:
    with open_bytes(path) as file:
        data, is_cut = file.read(_HEAD_BYTES) + file.readline(LONGEST_LINE), bool(file.read(1))
    text = "PAR1"
    if not re.match(rb"PAR1[\0-\x1f]", data):
        text = normalise(data.decode(guess_encoding(path, io.BytesIO(data), named)[0], "ignore"))
    text = text.replace("\r\n", "\n").removesuffix("\x1a")
    text = text.replace(choose_newline(text.count("\r"), text.count("\n")), "\n")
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
