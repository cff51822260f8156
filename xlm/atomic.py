"""Atomic writes and locks: a kill or a full disk leaves the earlier version intact."""

import errno
import glob
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from xlm.errors import StorageError
from xlm.paths import failure_advice
from xlm.privacy import EVERYONE, Readers, copy_permissions

if sys.platform != "win32":
    import fcntl

PARTIAL_SUFFIX = ".partial"
_PARTIAL_END = re.compile(r"\.[0-9a-f]{16}\.partial$")
# Of a file's name, in that of its partial file. Names have at most 255 bytes, 4 to a character.
_LONGEST_STEM = 50
_FILE_MODE = 0o666  # what `open` asks for, before the umask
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
def replacing(
    path: Path, readers: Readers = EVERYONE, *, overwrite: bool = True
) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on disk."""
    with writing_to(path), _replacement(path.parent, readers) as files:
        yield files.open(path.name)
        files.commit(overwrite)


@contextmanager
def replacing_together(
    folder: Path, readers: Readers = EVERYONE, *, overwrite: bool = True
) -> Iterator["Replacement"]:
    """Yield a way to write several files in `folder`. They all appear at the end, or none does.

    The folder is made if it is missing. A file keeps the mode of the one that it replaces, as far
    as `readers` allow. Without `overwrite`, it is an error if any of the files exists by then.
    """
    with writing_to(folder), _replacement(folder, readers) as files:
        yield files
        files.commit(overwrite)


def require_writable(path: Path) -> None:
    """Raise now what `replacing` would raise once the work is done. Nothing is left behind."""
    with writing_to(path), _replacement(path.parent, EVERYONE) as files:
        files.open(path.name)


@contextmanager
def _replacement(folder: Path, readers: Readers) -> Iterator["Replacement"]:
    with ExitStack() as cleanup:
        for missing in reversed(_missing_folders(folder)):
            missing.mkdir(exist_ok=True)
            cleanup.callback(_quietly, missing.rmdir)  # which leaves one that has got its files
        yield Replacement(folder, readers, cleanup)


def _missing_folders(folder: Path) -> list[Path]:
    return [path for path in (folder, *folder.parents) if not os.path.lexists(path)]


class Replacement:
    """New files for a folder. Until `commit`, each has a hidden name that no other writer has."""

    def __init__(self, folder: Path, readers: Readers, cleanup: ExitStack) -> None:
        self._folder = folder
        self._readers = readers
        self._cleanup = cleanup
        self._files: dict[Path, BinaryIO] = {}
        self._outdated: list[Path] = []

    def open(self, name: str) -> BinaryIO:
        """Start the file that will be called `name`. The caller does not close it."""
        path = self._folder / name
        if path.is_dir():
            raise StorageError(f"{path} is a folder, not a file. Name another output.")
        remove_leftovers(self._folder, name)
        file = self._start_partial(path)
        if path.exists():
            copy_permissions(path, Path(file.name))
        self._readers.restrict(Path(file.name))
        self._files[path] = file
        return file

    def remove(self, name: str) -> None:
        """Delete a file, if there is one, as the new ones appear."""
        self._outdated.append(self._folder / name)

    def _start_partial(self, path: Path) -> BinaryIO:
        def create(name: str, flags: int) -> int:
            return os.open(name, flags, _FILE_MODE & self._readers.mask)

        while True:
            partial = _partial_name(path)
            self._cleanup.callback(_quietly, partial.unlink)
            file = open(partial, "xb", opener=create)  # noqa: SIM115 (the next line closes it)
            self._cleanup.callback(_quietly, file.close)
            # The lock tells other writers that this is no leftover. One may just have been quicker.
            self._cleanup.enter_context(_holding(partial))
            if partial.exists():
                return file

    def commit(self, overwrite: bool) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
            file.close()
        if len(self._files) == 1 and overwrite and not self._outdated:
            ((path, file),) = self._files.items()
            _replace(Path(file.name), path)
            return

        # Two writers take turns, so that the folder never ends up with some files of each.
        with _holding(self._folder), ExitStack() as undo:
            for path in self._files:
                if not overwrite and os.path.lexists(path):
                    raise StorageError(f"another command has written {path}. Name another output.")
            for path in self._outdated:
                self._prepare_undo(path, undo)
                path.unlink(missing_ok=True)
            for path, file in self._files.items():
                self._prepare_undo(path, undo)
                _replace(Path(file.name), path)
            undo.pop_all()

    def _prepare_undo(self, path: Path, undo: ExitStack) -> None:
        if not os.path.lexists(path):
            undo.callback(_quietly, path.unlink)
            return
        earlier = _partial_name(path)
        self._cleanup.callback(_quietly, earlier.unlink)
        with suppress(OSError):  # some file systems have no hard links
            earlier.hardlink_to(path)
        undo.callback(_quietly, lambda: earlier.replace(path))


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:_LONGEST_STEM]}.{secrets.token_hex(8)}{PARTIAL_SUFFIX}")


def _quietly(step: Callable[[], object]) -> None:
    """Tidy up, without hiding the error that has made it necessary."""
    with suppress(OSError):
        step()


def remove_leftovers(folder: Path, name: str = "") -> None:
    """Delete the partial files of writers that were killed: all of them, or those of one `name`."""
    for partial in folder.glob(f".{glob.escape(name[:_LONGEST_STEM])}*{PARTIAL_SUFFIX}"):
        if name and not _PARTIAL_END.search(partial.name):
            continue  # It is some other program's.
        with suppress(OSError):
            if sys.platform == "win32":
                partial.unlink()  # This fails as long as its writer has it open.
            else:
                with partial.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    partial.unlink()


@contextmanager
def _holding(path: Path) -> Iterator[None]:
    """Lock a file or a folder itself, where the system can. This leaves no lock file behind."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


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


def write_text(path: Path, text: str, readers: Readers = EVERYONE) -> None:
    with replacing(path, readers) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
