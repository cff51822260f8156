"""Paths as users write them, and the guard that keeps every command from replacing a file."""

import errno
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from xlm.errors import DataError, StorageError

_RUN_FILE = re.compile(
    r"checkpoint_\w+\.pt|text\.field|vocab\.txt|options\.toml|metrics\.jsonl|(samples|stages)\.json"
    r"|report\.html|tensorboard|earlier-[\d-]+|\.lock"
)
_MODEL_FILE = re.compile(
    r"\w*config\.json|tokenizer\.\w+|vocab\.(json|txt)|merges\.txt|\w+_tokens(_map)?\.json"
    r"|.*\.(safetensors(\.index\.json)?|bin|model)|README\.md"
)


def user_path(written: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, leave a name such as `~draft` as it is."""
    return Path(os.path.expanduser(written))  # noqa: PTH111


def shell_line(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def is_run_folder(path: Path) -> bool:
    marks = ("checkpoint_last.pt", "checkpoint_best.pt", "stages.json")
    return any(os.path.lexists(path / name) for name in marks)


def is_run_file(path: Path) -> bool:
    named = (each for each in (path, *path.parents[:2]) if _RUN_FILE.fullmatch(each.name))
    return any(is_run_folder(each.parent) for each in named)


def is_model_file(path: Path) -> bool:
    """Whether this is part of a model in Hugging Face's format."""
    if not _MODEL_FILE.fullmatch(path.name) or not (path.parent / "config.json").exists():
        return False
    return any(each.suffix in (".safetensors", ".bin") for each in path.parent.iterdir())


def refuse_replacing(output: Path, **inputs: str | os.PathLike[str] | None) -> None:
    """Raise if `output` is a run's file, or among `inputs`: files, folders, globs or `-`."""
    from xlm.data.files import find_files

    target = Path(os.path.realpath(output))
    if is_run_file(target) and target.name != "report.html":
        raise StorageError(f"the output would replace a run's file, {output}. Name another.")
    for role, name in inputs.items() if target.is_file() else ():
        found: list[Any] = [0] if name == "-" else []
        with suppress(DataError, OSError):  # reading it will report that
            if name and name != "-":
                found += filter(is_model_file, Path(name).glob("*"))
                found += find_files(os.fspath(name))
        with suppress(OSError):  # standard input may be closed
            if any(os.path.samefile(each, target) for each in found):  # noqa: PTH121
                raise StorageError(f"the output would replace the {role}, {output}. Name another.")


def failure_advice(error: BaseException) -> str:
    """Return advice for a failure that lies with the system and not with the path, if it does."""
    number = getattr(error, "errno", None)
    if number == errno.EMFILE:
        return "Allow more open files, as with `ulimit -n 4096`."
    return "Free some space." if number in (errno.ENOSPC, errno.EDQUOT) else ""
