"""The on-disk cache: each entry is keyed by a hash of its inputs and written atomically."""

import hashlib
import itertools
import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
from filelock import Timeout

from xlm.atomic import PARTIAL_SUFFIX, locking, writing_to
from xlm.paths import user_path
from xlm.privacy import OWNER, Readers
from xlm.textfile import content_digest

# Part of every key. Raise it when the same files would give other entries.
_VERSION = 9
# Lists an entry's files with their digests, so that one that is cut short or damaged is rebuilt.
_MANIFEST = "manifest.json"


def is_pipe(path: str) -> bool:
    """Return whether the path is a pipe or a device, which can be read only once."""
    return path in ("-", "/dev/stdin") or Path(path).is_fifo() or Path(path).is_char_device()


def copy_pipe(path: str, target: Path) -> None:
    with target.open("wb") as file:
        if path == "-":
            shutil.copyfileobj(sys.stdin.buffer, file)
        else:
            with Path(path).open("rb") as pipe:
                shutil.copyfileobj(pipe, file)


class Cache:
    def __init__(self, folder: str | None = None, sources: Iterable[Path] = ()) -> None:
        """The entries are made from the files `sources`, and are as private as those."""
        default = os.environ.get("XLM_CACHE") or platformdirs.user_cache_dir("xlm", appauthor=False)
        self.folder = user_path(folder or default).absolute()
        self._readers = Readers.of(sources, self.folder)

    def entry(self, kind: str, inputs: Any, build: Callable[[Path], object]) -> Path:
        """Return the entry's folder, calling `build` under a lock if it is missing or damaged."""
        return self._entry(kind, inputs, build, self._readers)

    def has(self, kind: str, inputs: Any) -> bool:
        return _is_complete(self._path(kind, inputs))

    def _path(self, kind: str, inputs: Any) -> Path:
        key = hashlib.sha256(json.dumps([_VERSION, inputs]).encode()).hexdigest()[:24]
        return self.folder / f"{kind}-{key}"

    def _entry(
        self, kind: str, inputs: Any, build: Callable[[Path], object], readers: Readers
    ) -> Path:
        entry = self._path(kind, inputs)
        if _is_complete(entry):
            with suppress(OSError):
                _restrict(entry, readers)  # The text may have been made private since.
            return entry
        unfinished = entry.with_suffix(PARTIAL_SUFFIX)
        if sys.platform != "win32" and (_is_closed(entry) or _is_closed(unfinished)):
            # In a shared cache, it is private to another user, or only they can repair it.
            return self._entry(kind, [inputs, os.getuid()], build, readers)
        with self._writing(), locking(entry.with_suffix(".lock"), wait=True) as is_locked:
            # Another run may have built it while this one waited for the lock.
            if not _is_complete(entry):
                _build_entry(entry, _partial(entry, is_locked), build, readers)
        return entry

    def json(self, kind: str, inputs: Any, compute: Callable[[], Any]) -> Any:
        """Return a cached value, which always comes back as JSON has it: lists for tuples."""

        def build(folder: Path) -> None:
            (folder / "value.json").write_bytes(json.dumps(compute()).encode())

        return json.loads((self.entry(kind, inputs, build) / "value.json").read_bytes())

    def keep_pipe(self, path: str) -> str:
        """Copy a pipe to a cached file, which can be reread on resume, and return its path."""
        if not is_pipe(path):
            return path
        name = "stdin" if path == "-" else Path(path).name
        with self._writing(), self._scratch_file() as copy:
            # Nothing tells who may read what comes through a pipe: it may just have been decrypted.
            copy.unlink(missing_ok=True)
            copy.touch(0o600)
            copy_pipe(path, copy)
            inputs = [name, content_digest(copy)]
            entry = self._entry("pipe", inputs, lambda folder: copy.rename(folder / name), OWNER)
        return str(entry / name)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with writing_to(self.folder, "name another place with --cache-dir"):
            self.folder.mkdir(parents=True, exist_ok=True)
            yield

    @contextmanager
    def _scratch_file(self) -> Iterator[Path]:
        """Yield a locked temporary file. Names are reused, so that leftovers do not pile up."""
        for slot in itertools.count():
            with ExitStack() as stack:
                try:
                    lock = locking(self.folder / f"pipe-{slot}.lock", wait=False)
                    is_locked = stack.enter_context(lock)
                except Timeout:
                    continue
                path = _partial(self.folder / f"pipe-{slot}", is_locked)
                stack.callback(path.unlink, missing_ok=True)
                yield path
                return


def _is_closed(folder: Path) -> bool:
    """Whether it belongs to another user, who does not let this one change it."""
    try:
        return folder.stat().st_uid != os.getuid() and not os.access(folder, os.R_OK | os.W_OK)
    except OSError:
        return False


def _partial(path: Path, is_locked: bool) -> Path:
    """Return a name to write under. Without a lock, it must be one that no other run has."""
    if is_locked:
        return path.with_suffix(PARTIAL_SUFFIX)
    return path.with_suffix(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


def _build_entry(
    entry: Path, partial: Path, build: Callable[[Path], object], readers: Readers
) -> None:
    shutil.rmtree(partial, ignore_errors=True)  # a killed run may have left it
    partial.mkdir()
    try:
        readers.restrict(partial)
        build(partial)
        _write_manifest(partial)
        _restrict(partial, readers)
        # On a file system without locks, another run may have built it meanwhile.
        if not _is_complete(entry):
            shutil.rmtree(entry, ignore_errors=True)
            partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _restrict(folder: Path, readers: Readers) -> None:
    for path in (folder, *folder.iterdir()):
        readers.restrict(path)


def _write_manifest(folder: Path) -> None:
    digests = {}
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        digests[path.name] = _digest(path)
    (folder / _MANIFEST).write_bytes(json.dumps(digests).encode())


def _is_complete(entry: Path) -> bool:
    try:
        digests = json.loads((entry / _MANIFEST).read_bytes())
        return all(_digest(entry / name) == digest for name, digest in digests.items())
    except (OSError, ValueError, AttributeError):
        return False


def _digest(path: Path) -> str:
    """Unlike `content_digest`, this raises OSError: a lost entry is no fault of the user's data."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
