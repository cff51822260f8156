"""Output files of the commands: written whole or not at all, and never over an input."""

import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from xlm.atomic import Replacement, replacing, replacing_together, require_writable, writing_to
from xlm.errors import DataError, OptionError, StorageError
from xlm.paths import find_files, is_model_file, link_target, refuse_replacing, user_path
from xlm.privacy import Readers

log = logging.getLogger(__name__)

# The names by which a shell refers to a file that the process has open already.
_STANDARD_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}
_NUMBERED_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")
# Under such a name, other programs would take a TSV file for another format, or for compressed.
_OTHER_FORMATS = (".csv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


class Terminated(KeyboardInterrupt):
    """A signal asked the process to end. Like Ctrl-C, it unwinds the stack, which tidies up."""

    def __init__(self, number: int) -> None:
        self.number = number  # the signal's, for the exit status


def guard_output(flags: dict[str, Any], *data: str | Path | None) -> list[Path]:
    """Before any work, refuse an --output that cannot be written, or that would destroy a file.

    Return the files of the command's --input and `data`. The output is to be as private as those.
    """
    name = flags["output"]
    if name in (None, "-"):
        return []
    if name.endswith(("/", os.sep)):
        raise StorageError(f"--output {name} names a folder. Name a file.")
    output = user_path(name)

    input_name = flags.get("input")
    if not input_name and flags.get("prompt") is None:
        # The shell may have redirected standard input from the very same file.
        input_name = "-"
    inputs = []
    for named in (input_name, *data):
        refuse_replacing(output, input=named)
        inputs += _files_of(named)
    _refuse_replacing_models(output, flags)
    if _descriptor(name) is not None:
        return inputs

    with writing_to(output):
        if output.is_file():
            _refuse_replacing_references(output, inputs)
        if not _is_stream(output):
            _refuse_protected(output)
            require_writable(link_target(output))
    return inputs


def require_tsv_name(name: str | None, subject: str) -> None:
    """`subject` begins the error's sentence, as in "the pairs are"."""
    if name and name.lower().endswith(_OTHER_FORMATS + _COMPRESSED):
        raise OptionError(f"--output {name}: {subject} text with tabs, so name it .tsv.")


def _files_of(name: str | Path | None) -> list[Path]:
    """Return the regular files that an input names. Reading it reports any fault."""
    if not name:
        return []
    pattern = "/dev/stdin" if name == "-" else os.fspath(name)
    with suppress(DataError, OSError), warnings.catch_warnings(action="ignore"):
        return [path for path in find_files(pattern) if path.is_file()]
    return []


def _refuse_replacing_models(output: Path, flags: dict[str, Any]) -> None:
    from xlm.checkpoint import refuse_replacing_data

    refuse_replacing(output, adapter=flags.get("adapter"))
    for name in (flags["checkpoint"], *(flags.get("ensemble") or ())):
        model = user_path(name)
        # A model's folder may also hold earlier outputs, which can be replaced.
        if not model.is_dir():
            refuse_replacing(output, checkpoint=model)
        refuse_replacing_data(output, model)
    if os.path.exists(output) and is_model_file(output.resolve()):  # noqa: PTH110 (never raises)
        raise StorageError(f"the output would replace a model's file, {output}. Name another.")


def _refuse_replacing_references(output: Path, inputs: Iterable[Path]) -> None:
    from xlm.data.other_side import is_other_side

    for source in inputs:
        if is_other_side(output, source):
            raise StorageError(
                f"the output would replace {output}, which looks like the other side of {source}. "
                "Name another output, or delete that file if it is not needed."
            )


def _refuse_protected(output: Path) -> None:
    """Renaming could replace a read-only file, but its owner has asked that nothing does."""
    if output.is_file() and not os.access(output, os.W_OK):
        raise StorageError(f"{output} is read-only. Name another output, or change its mode.")


@contextmanager
def text_output(
    name: str | None, sources: Iterable[Path] = ()
) -> Iterator[Callable[[str], object]]:
    """Yield a function that writes lines to a file, or else to standard output."""
    if name is None or name == "-":
        yield lambda text: print(text, end="", flush=True)
        return

    from xlm.data.other_side import remember_output

    with output_file(name, sources, by_lines=True) as file:
        yield lambda text: file.write(text.encode())
    if _descriptor(name) is None and user_path(name).is_file():
        remember_output(user_path(name))
    log.info("Wrote %s.", name)


@contextmanager
def output_file(
    name: str, sources: Iterable[Path] = (), *, by_lines: bool = False
) -> Iterator[BinaryIO]:
    """Open a file for an atomic write, as private as `sources`. A stream is written in place.

    If it is written `by_lines` and the command is stopped, those so far are kept beside it.
    """
    path = user_path(name)
    descriptor = _descriptor(name)
    with writing_to(path):
        if descriptor is not None:
            # Opening it again by its name would empty a file that the shell appends to with `>>`.
            with os.fdopen(os.dup(descriptor), "wb") as file:
                yield file
        elif _is_stream(path):
            with path.open("wb") as file:
                yield file
        else:
            with _regular_file(path, sources, by_lines) as regular_file:
                yield regular_file


@contextmanager
def output_folder(name: str, sources: Iterable[Path]) -> Iterator[Replacement]:
    """Open a folder for new files, which all appear or none. They are as private as `sources`."""
    folder = user_path(name)
    readers = Readers.of(sources, folder)
    with _signals_as_exceptions(), replacing_together(folder, readers, overwrite=False) as files:
        yield files


def _is_stream(path: Path) -> bool:
    """Whether it is a device or a pipe."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _descriptor(name: str) -> int | None:
    """Return the file descriptor that a name such as /dev/stdout or /dev/fd/3 stands for."""
    match = _NUMBERED_DESCRIPTOR.fullmatch(name)
    if match:
        return int(match[1])
    return _STANDARD_DESCRIPTORS.get(name)


@contextmanager
def _regular_file(path: Path, sources: Iterable[Path], by_lines: bool) -> Iterator[BinaryIO]:
    refuse_replacing(path)
    _refuse_protected(path)
    target = link_target(path)
    with _signals_as_exceptions(), replacing(target, Readers.of(sources, target.parent)) as file:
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
