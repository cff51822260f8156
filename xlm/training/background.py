"""Writing checkpoints on a thread, so that a GPU does not wait for the disk."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

Files = dict[str, dict[str, Any]]  # states by file name, in the order of writing

_MOST_WAITING = 3  # the best, a periodic and the last checkpoint; each may hold its own snapshot


def _followed_by(earlier: Files, later: Files) -> Files:
    return {name: state for name, state in earlier.items() if name not in later} | later


class BackgroundWriter:
    """Writes one save at a time. Of a file that is saved again while it waits, the newer wins."""

    def __init__(self, write: Callable[[Files], None]) -> None:
        self._write, self._thread = write, ThreadPoolExecutor(1, "xlm-save")
        self._job: tuple[Future[None], Files] | None = None
        self._waiting: Files = {}

    def add(self, files: Files) -> None:
        self._waiting = _followed_by(self._waiting, files)
        self.poll(wait=len(self._waiting) > _MOST_WAITING)

    def poll(self, wait: bool) -> None:
        """Start what waits, and raise what has failed. A failed save is tried again next time."""
        while self._job or self._waiting:
            if self._job is None:
                self._job = self._thread.submit(self._write, self._waiting), self._waiting
                self._waiting = {}
            future, files = self._job
            if not (wait or future.done()):
                return
            error, self._job = future.exception(), None
            if error:
                self._waiting = _followed_by(files, self._waiting)
                raise error
