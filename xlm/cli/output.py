"""Output files of the commands: written whole or not at all, and never over an input."""

import itertools
import logging
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from xlm.atomic import replacing, writing_to
from xlm.errors import StorageError
from xlm.paths import is_model_file, refuse_replacing, user_path

log = logging.getLogger(__name__)

_DESCRIPTOR = re.compile(r"/dev/std(?:(out)|err)|/(?:dev|proc/self)/fd/(\d+)")


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number  # the signal's


def guard_output(flags: dict[str, Any], *data: str | Path | None) -> None:
    """Check a command's --output against its --input or `data`, its model and its adapter."""
    if flags["output"] in (None, "-"):
        return
    model = user_path(flags["checkpoint"])
    refuse_replacing(
        output := user_path(flags["output"]),
        input=flags.get("input") or ("-" if flags.get("prompt") is None else None),
        checkpoint=None if model.is_dir() else model,  # a folder may hold earlier outputs
        adapter=flags.get("adapter"),
    )
    for name in data:
        refuse_replacing(output, input=name)
    for member in filter(Path.is_file, map(user_path, flags.get("ensemble", ()))):
        refuse_replacing(output, checkpoint=member)
    if output.exists() and is_model_file(output.resolve()):
        raise StorageError(f"the output would replace a model's file, {output}. Name another.")


@contextmanager
def output_file(name: str, *, by_lines: bool = False) -> Iterator[BinaryIO]:
    """Open an output file for an atomic write. A device or a pipe is written in place.

    If it is written `by_lines` and the command is stopped, those so far are kept beside it.
    """
    path = user_path(name)
    with writing_to(path), ExitStack() as stack:
        if match := _DESCRIPTOR.fullmatch(name):  # reopening it would undo the shell's `>>`
            number = int(match[2] or (1 if match[1] else 2))
            yield stack.enter_context(os.fdopen(os.dup(number), "wb"))
        elif path.exists() and not path.is_file():
            yield stack.enter_context(path.open("wb"))
        else:
            refuse_replacing(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_signals_as_exceptions())
            file = stack.enter_context(replacing(path.resolve()))
            try:
                yield file
            except BaseException:
                if by_lines and file.tell():
                    _keep_unfinished(file, path)
                raise


@contextmanager
def text_output(name: str | None) -> Iterator[Callable[[str], object]]:
    """Yield a function that writes lines to a file, or else to standard output."""
    if name is None or name == "-":
        yield lambda text: print(text, end="", flush=True)
        return
    with output_file(name, by_lines=True) as file:
        yield lambda text: file.write(text.encode())
    log.info("Wrote %s.", name)


def _keep_unfinished(file: BinaryIO, path: Path) -> None:
    names = (f"{path.stem}.unfinished{f'-{n}' * (n > 1)}{path.suffix}" for n in itertools.count(1))
    kept = next(new for name in names if not os.path.lexists(new := path.with_name(name)))
    with suppress(OSError):
        file.close()
        Path(file.name).rename(kept)
        log.warning("%s is not written. The lines finished so far are in %s.", path, kept)


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        raise Terminated(number)

    numbers = filter(None, (getattr(signal, name, None) for name in ("SIGTERM", "SIGHUP")))
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, a hang-up is ignored
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield
