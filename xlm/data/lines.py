"""Files as clean text. Lines end at newlines only, never at U+2028, U+0085 or a form feed."""

import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from xlm.data.encoding import detect_form
from xlm.data.files import open_bytes
from xlm.errors import DataError
from xlm.text.tokenizer import normalise

LONGEST_LINE = 1_000_000  # characters, where a line must be held whole
_CHUNK = 1 << 18


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Normalised text in bounded chunks. Each ends with a newline, or within a very long line."""
    form = detect_form(path, encoding)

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
    """Where to cut before `limit`: ahead of a word's spaces, else between whole characters."""
    space = text.rfind(" ", (start + limit) // 2, limit)
    if space > 0 and (length := len(text[start:space].rstrip())):
        return start + length
    whole = (i for i in range(limit, start, -1) if not unicodedata.combining(text[i]))
    return next(whole, limit)


def read_lines(
    path: Path, encoding: str | None = None, longest: int = LONGEST_LINE
) -> Iterator[str]:
    """Whole lines, blank ones included, without their newline."""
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
