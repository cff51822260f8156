"""Output files of the commands: written whole or not at all, and never over an input."""

import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from xlm.atomic import Replacement, replacing, replacing_together, writing_to
from xlm.errors import StorageError
from xlm.paths import is_model_file, refuse_replacing, user_path
from xlm.privacy import Readers

log = logging.getLogger(__name__)

# The names by which a shell refers to a file that the process has open already.
_STANDARD_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}
_NUMBERED_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")


class Terminated(KeyboardInterrupt):
    """A signal asked the process to end. Like Ctrl-C, it unwinds the stack, which tidies up."""

    def __init__(self, number: int) -> None:
        self.number = number  # the signal's, for the exit status


def guard_output(flags: dict[str, Any], *data: str | Path | None) -> None:
    """Check a command's --output against its --input or `data`, its model and its adapter."""
    if flags["output"] in (None, "-"):
        return
    output = user_path(flags["output"])

    input_name = flags.get("input")
    if not input_name and flags.get("prompt") is None:
        # The shell may have redirected standard input from the very same file.
        input_name = "-"
    refuse_replacing(output, input=input_name)

    checkpoint = user_path(flags["checkpoint"])
    # A model's folder may also hold earlier outputs, which can be replaced.
    if not checkpoint.is_dir():
        refuse_replacing(output, checkpoint=checkpoint)
    refuse_replacing(output, adapter=flags.get("adapter"))
    for name in data:
        refuse_replacing(output, input=name)
    for name in flags.get("ensemble", ()):
        member = user_path(name)
        if member.is_file():
            refuse_replacing(output, checkpoint=member)
    if output.exists() and is_model_file(output.resolve()):
        raise StorageError(f"the output would replace a model's file, {output}. Name another.")


@contextmanager
def text_output(name: str | None) -> Iterator[Callable[[str], object]]:
    """Yield a function that writes lines to a file, or else to standard output."""
    if name is None or name == "-":
        yield lambda text: print(text, end="", flush=True)
        return
    with output_file(name, by_lines=True) as file:
        yield lambda text: file.write(text.encode())
    log.info("Wrote %s.", name)


@contextmanager
def output_file(name: str, *, by_lines: bool = False) -> Iterator[BinaryIO]:
    """Open an output file for an atomic write. A device or a pipe is written in place.

    If it is written `by_lines` and the command is stopped, those so far are kept beside it.
    """
    path = user_path(name)
    descriptor = _descriptor(name)
    with writing_to(path):
        if descriptor is not None:
            # Opening it again by its name would empty a file that the shell appends to with `>>`.
            with os.fdopen(os.dup(descriptor), "wb") as file:
                yield file
        elif path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
        else:
            with _regular_file(path, by_lines) as regular_file:
                yield regular_file


@contextmanager
def output_folder(name: str, sources: Iterable[Path]) -> Iterator[Replacement]:
    """Open a folder for new files, which all appear or none. They are as private as `sources`."""
    folder = user_path(name)
    readers = Readers.of(sources, folder)
    with _signals_as_exceptions(), replacing_together(folder, readers, overwrite=False) as files:
        yield files


def _descriptor(name: str) -> int | None:
    """Return the file descriptor that a name such as /dev/stdout or /dev/fd/3 stands for."""
    match = _NUMBERED_DESCRIPTOR.fullmatch(name)
    if match:
        return int(match[1])
    return _STANDARD_DESCRIPTORS.get(name)


@contextmanager
def _regular_file(path: Path, by_lines: bool) -> Iterator[BinaryIO]:
    refuse_replacing(path)
    # Resolving the path replaces a link's target, and leaves the link.
    with _signals_as_exceptions(), replacing(path.resolve()) as file:
        try:
            yield file
        except BaseException:
            if by_lines and file.tell() > 0:
                _keep_unfinished(file, path)
            raise


def _keep_unfinished(file: BinaryIO, path: Path) -> None:
    """Save what was written of `out.txt` as `out.unfinished.txt`, under a name that is free."""
    kept = path.with_name(f"{path.stem}.unfinished{path.suffix}")
    number = 1
    while os.path.lexists(kept):
        number += 1
        kept = path.with_name(f"{path.stem}.unfinished-{number}{path.suffix}")
    # A failure here must not hide the error that stopped the command.
    with suppress(OSError):
        file.close()
        Path(file.name).rename(kept)
        log.warning("%s is not written. The lines finished so far are in %s.", path, kept)


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    """Raise `Terminated` on a signal that would otherwise end the process on the spot."""
    # Python lets only the main thread handle signals.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [signal.SIGTERM]
    if sys.platform != "win32":
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers:
            # Any other handler stays: under nohup, for example, a hang-up is ignored.
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _raise_terminated)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _raise_terminated(number: int, frame: object) -> NoReturn:
    raise Terminated(number)
