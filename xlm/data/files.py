"""Files as bytes: finding them, unpacking them and telling them apart by content."""

import bz2
import glob
import gzip
import hashlib
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from xlm.errors import DataError

_PACKED_SUFFIXES = (".gz", ".bz2", ".xz")
_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d%s" % (n, block): bz2.open for n in range(1, 10) for block in (b"1AY&", b"\x17rE8")},
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as text or CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"PAR1": "a Parquet file. Convert it to JSON Lines",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or pipe it in from zstdcat",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the file",
}


def find_files(pattern: str) -> list[Path]:
    """The files that a path, a folder or a glob stands for, in a fixed order."""
    expanded = os.path.expanduser(pattern)  # noqa: PTH111 (Path's own raises on an unknown user)
    matches = [expanded] if os.path.lexists(expanded) else glob.glob(expanded, recursive=True)  # noqa: PTH207
    if not matches:
        raise DataError(f"{pattern}: no such file or folder. Check the path.")
    files: list[Path] = []
    for match in sorted(map(Path, matches)):
        files += _visible_files(match) if match.is_dir() else [match]
    if not files:
        raise DataError(f"{pattern} holds no files.")
    return list(dict.fromkeys(files))


def _visible_files(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and path.name not in ("Thumbs.db", "desktop.ini")
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def unpacked_name(path: Path) -> Path:
    """`train.en.gz` is named as `train.en` is."""
    return path.with_suffix("") if path.suffix.lower() in _PACKED_SUFFIXES else path


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise DataError(f"cannot read {path}: {reason}.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, unpacked if its first bytes say that it is packed."""
    with reading(path):
        with path.open("rb") as file:
            head = file.read(32)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise DataError(f"{path} is not text: it is {what}.")
        opener = next((o for magic, o in _OPENERS.items() if head.startswith(magic)), None)
        with opener(path) if opener else path.open("rb") as file:
            yield file


def content_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
