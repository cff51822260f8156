"""From a file and its layout to clean lines of text.

Lines end at newlines only, never at U+2028, U+0085 or a form feed.
"""

import io
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from xlm.data.converters import SGML, convert
from xlm.data.converters.sgml import paired_texts
from xlm.data.layout import FileLayout
from xlm.errors import DataError
from xlm.text.tokenizer import normalise
from xlm.textfile import open_bytes

# In characters, for readers that hold a whole line in memory.
LONGEST_LINE = 1_000_000
# Large enough that Python's overhead for each chunk is nothing, and small beside a model.
CHUNK_CHARACTERS = 1 << 18
# Old DOS tools close a file with Ctrl-Z.
END_OF_FILE_MARK = "\x1a"

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def unpacked_name(path: Path) -> Path:
    """Drop a compression suffix: `train.en.gz` becomes `train.en`."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        return path.with_suffix("")
    return path


def file_type(path: Path) -> str:
    """Return the suffix that tells what a file holds: `.csv` for `Pairs.CSV.gz`."""
    return unpacked_name(path).suffix.lower()


def read_lines(path: Path, layout: FileLayout, longest: int = LONGEST_LINE) -> Iterator[str]:
    """Yield every line, blank ones included, without its newline."""
    lines_read = 0
    unfinished = ""
    for chunk in read_chunks(path, layout):
        lines = (unfinished + chunk).split("\n")
        if len(unfinished) + len(chunk) > longest:
            for number, line in enumerate(lines, start=lines_read + 1):
                if len(line) > longest:
                    raise line_too_long(path, number, longest)
        unfinished = lines.pop()
        lines_read += len(lines)
        yield from lines


def line_too_long(path: Path, line: int, longest: int = LONGEST_LINE) -> DataError:
    return DataError(
        f"{path}, line {line}: over {longest:,} characters. "
        "This file should hold one sentence or record a line."
    )


def aligned_lines(
    files: Sequence[tuple[Path, FileLayout]], may_ask: bool = True
) -> list[Iterator[str]]:
    """Return the lines of each of several aligned files. Segments with ids are paired by those."""
    if any(layout.converter != SGML for _, layout in files):
        return [read_lines(path, layout) for path, layout in files]
    paths = [path for path, _ in files]
    chunks = [raw_chunks(path, layout) for path, layout in files]
    return [map(normalise, texts) for texts in paired_texts(paths, chunks, may_ask)]


def read_chunks(path: Path, layout: FileLayout) -> Iterator[str]:
    """Yield normalised text in chunks that end at a newline, or within a very long line."""
    if layout.converter:
        return _joined(converted_lines(path, layout))
    return raw_chunks(path, layout)


def converted_lines(path: Path, layout: FileLayout) -> Iterator[str]:
    """Yield the lines that a publisher's format stands for, not yet normalised."""
    return convert(path, layout, raw_chunks(path, layout))


def _joined(lines: Iterable[str]) -> Iterator[str]:
    chunk = io.StringIO()
    for line in lines:
        chunk.write(line + "\n")
        if chunk.tell() >= CHUNK_CHARACTERS:
            yield normalise(chunk.getvalue())
            chunk = io.StringIO()
    if chunk.tell():
        yield normalise(chunk.getvalue())


def raw_chunks(path: Path, layout: FileLayout) -> Iterator[str]:
    """Yield chunks of the file's own text, even if it has a converter."""
    with open_bytes(path) as raw, io.TextIOWrapper(raw, layout.encoding, newline="") as file:
        text = file.read(CHUNK_CHARACTERS)
        following = file.read(CHUNK_CHARACTERS)
        while following:
            cut = text.rfind(layout.newline) + 1
            if cut == 0:
                cut = find_cut(text, len(text) - 1)
            yield _cleaned(text[:cut], layout.newline)
            text = text[cut:] + following
            following = file.read(CHUNK_CHARACTERS)
    text = _cleaned(text.removesuffix(END_OF_FILE_MARK), layout.newline)
    if text:
        yield text.removesuffix("\n") + "\n"


def _cleaned(text: str, newline: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace(newline, "\n")
    return normalise(text)


def find_cut(text: str, limit: int, start: int = 0) -> int:
    """Return a cut before `limit`: at a word boundary, or else not at a combining mark."""
    # Look only in the second half, so that no piece is very short.
    space = text.rfind(" ", (start + limit) // 2, limit)
    if space > 0:
        words = text[start:space].rstrip()
        if words:
            return start + len(words)
    for cut in range(limit, start, -1):
        if not unicodedata.combining(text[cut]):
            return cut
    return limit
