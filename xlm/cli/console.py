"""Sending the library's notes and warnings to standard error."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from xlm.errors import XLMWarning


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # which knows how to write past a progress bar

        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a closed terminal must not cost a run its last save
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    log, handler = logging.getLogger("xlm"), _Handler()
    level, shown = log.level, set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            log.warning("%s", message)

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", XLMWarning)
            warnings.showwarning = show
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
