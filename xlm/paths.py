"""Paths as users write them, and the guard that keeps every command from replacing a file."""

import errno
import glob
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from xlm.errors import DataError, StorageError, listed, warn

# A folder that holds any of these is a run's.
_RUN_MARKS = ("checkpoint_last.pt", "checkpoint_best.pt", "stages.json")
# The files and folders that a run writes there.
_RUN_FILE = re.compile(
    r"checkpoint_\w+\.pt|text\.field|vocab\.txt|options\.toml|metrics\.jsonl|(samples|stages)\.json"
    r"|report\.html|tensorboard|earlier-[\d-]+|\.lock"
)
# The files of a model in Hugging Face's format.
_MODEL_FILE = re.compile(
    r"\w*config\.json|tokenizer\.\w+|vocab\.(json|txt)|merges\.txt|\w+_tokens(_map)?\.json"
    r"|.*\.(safetensors(\.index\.json)?|bin|model)|README\.md"
)
# What the cache holds, which a user may have put beside the data.
_CACHE_ENTRY = re.compile(r"\w+-[0-9a-f]{24}|[\w.-]+\.(lock|partial)")
# What Windows puts in a folder, and what Excel puts beside a workbook that is open.
_WINDOWS_LITTER = re.compile(r"Thumbs\.db|desktop\.ini|~\$.*")
_STANDARD_INPUT = 0  # its file descriptor


def user_path(written: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, leave a name such as `~draft` as it is."""
    return Path(os.path.expanduser(written))  # noqa: PTH111


def link_target(output: Path) -> Path:
    """Return the file to replace, so that an output that is a symbolic link stays one."""
    if os.path.islink(output):  # noqa: PTH114 (never raises)
        return Path(os.path.realpath(output))
    return output


def shell_line(words: list[str]) -> str:
    """Quote a command, so that the user can paste it."""
    if sys.platform == "win32":
        return subprocess.list2cmdline(words)
    return shlex.join(words)


def is_run_folder(path: Path) -> bool:
    return any(os.path.lexists(path / name) for name in _RUN_MARKS)


def is_run_file(path: Path) -> bool:
    """Whether a run wrote this, in its folder or in a subfolder such as tensorboard/."""
    for part in (path, *path.parents[:2]):
        if _RUN_FILE.fullmatch(part.name) and is_run_folder(part.parent):
            return True
    return False


def is_model_file(path: Path) -> bool:
    """Whether this is part of a model in Hugging Face's format."""
    if not _MODEL_FILE.fullmatch(path.name) or not (path.parent / "config.json").exists():
        return False
    return any(sibling.suffix in (".safetensors", ".bin") for sibling in path.parent.iterdir())


def find_files(pattern: str) -> list[Path]:
    """Return the files that a path, a folder or a glob matches, in a fixed order."""
    path = user_path(pattern)
    if not os.path.lexists(path):
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207
        if not matches:
            raise DataError(f"{pattern}: no such file or folder. Check the path.")
        files = list(_data_among(sorted(Path(match) for match in matches)))
    elif path.is_dir():
        files = list(_data_in(path))
    else:
        files = [path]
    if not files:
        raise DataError(f"{pattern} holds no files of data.")
    # A recursive glob matches a folder, and then its files again.
    return list(dict.fromkeys(files))


def _data_in(folder: Path) -> Iterator[Path]:
    children = []
    for path in folder.glob("[!.]*"):
        may_loop = path.is_symlink() and not path.is_file()
        if not may_loop:
            children.append(path)
    return _data_among(sorted(children))


def _data_among(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files, and those in the folders, but not what xlm itself has written there."""
    for path in paths:
        if _CACHE_ENTRY.fullmatch(path.name) or is_run_file(path) or is_model_file(path):
            continue
        if _WINDOWS_LITTER.fullmatch(path.name):
            continue
        if is_run_folder(path):
            # Whatever else lies there may be the model's own output.
            other_files = [str(file) for file in _data_in(path)]
            if other_files:
                warn(f"not read, as they lie in a run's folder: {listed(other_files, 3)}")
        elif path.is_dir():
            yield from _data_in(path)
        elif path.is_file():
            yield path


def refuse_replacing(output: Path, **inputs: str | os.PathLike[str] | None) -> None:
    """Raise if `output` is a run's file, or among `inputs`: files, folders, globs or `-`."""
    target = Path(os.path.realpath(output))
    if is_run_file(target) and target.name != "report.html":
        raise StorageError(f"the output would replace a run's file, {output}. Name another.")
    if not target.is_file():
        return
    for role, name in inputs.items():
        if name and _is_among(target, os.fspath(name)):
            raise StorageError(f"the output would replace the {role}, {output}. Name another.")


def _is_among(target: Path, input_name: str) -> bool:
    files: list[Path | int] = []
    if input_name == "-":
        files.append(_STANDARD_INPUT)
    else:
        with suppress(DataError, OSError):  # reading the input will report that
            files += [path for path in Path(input_name).glob("*") if is_model_file(path)]
            files += find_files(input_name)
    try:
        return any(os.path.samefile(file, target) for file in files)  # noqa: PTH121
    except OSError:  # standard input may be closed
        return False


def failure_advice(error: BaseException) -> str:
    """Return advice for a failure that lies with the system and not with the path, if it does."""
    number = getattr(error, "errno", None)
    if number == errno.EMFILE:
        return "Allow more open files, as with `ulimit -n 4096`."
    if number in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space."
    return ""
