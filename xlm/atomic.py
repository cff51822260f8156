"""Atomic file writes: a kill or a full disk leaves the earlier version intact."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xlm.errors import StorageError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def writing_to(path: Path, way_out: str = "") -> Iterator[None]:
    """Turn a failed write into a StorageError about `path`, with `way_out` as extra advice."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError raised while handling it.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        full = cause.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "Free some space" if full else "Check the path and its permissions"
        raise StorageError(
            f"cannot write {path}: {cause.strerror or cause}. Earlier files are unchanged. "
            f"{advice}{way_out and ', or ' + way_out}."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on disk."""
    # One fixed name, so that files left by killed processes cannot pile up.
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with writing_to(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
