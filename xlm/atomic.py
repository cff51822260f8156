"""Atomic writes and locks: a kill or a full disk leaves the earlier version intact."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from xlm.errors import StorageError
from xlm.paths import failure_advice

PARTIAL_SUFFIX = ".partial"
# On Windows, wait up to two minutes for a reader, which is enough to load a large checkpoint.
_WINDOWS_TRIES = 240
_SECONDS_BETWEEN_TRIES = 0.5
# How file systems without locks, as on some clusters, refuse one.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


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
        advice = failure_advice(cause).rstrip(".") or "Check the path and its permissions"
        if way_out:
            advice += f", or {way_out}"
        raise StorageError(
            f"cannot write {path}: {cause.strerror or cause}. Earlier files are unchanged. "
            f"{advice}."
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
            _replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _replace(new: Path, path: Path) -> None:
    if sys.platform == "win32":
        # Windows cannot replace a file while another process reads it.
        for _ in range(_WINDOWS_TRIES):
            with suppress(PermissionError):
                new.replace(path)
                return
            time.sleep(_SECONDS_BETWEEN_TRIES)
    new.replace(path)


@contextmanager
def locking(path: Path, *, wait: bool) -> Iterator[bool]:
    """Hold a lock that ends with the process. Yield false where the file system has no locks.

    A marker file is no substitute: a job that is requeued on another node could never break it.
    """
    timeout = -1 if wait else 0
    lock = FileLock(path, timeout, thread_local=False, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        yield lock.is_locked


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
