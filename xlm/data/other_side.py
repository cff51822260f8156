"""Whether an output would replace the other side of an aligned corpus: dev.de, given dev.en."""

import os
import re
from contextlib import suppress
from pathlib import Path

from xlm.data.cache import Cache
from xlm.data.file_names import suffix_language
from xlm.data.files import unpacked_name
from xlm.data.languages import by_code
from xlm.errors import StorageError
from xlm.textfile import content_digest, open_bytes

_SIDE_NAMES = ("src", "source", "tgt", "trg", "target", "ref", "reference")
# What may follow a language's code: a script, as in yor_Latn, or a region, as in pt-BR.
_SCRIPT_OR_REGION = re.compile(r"(?<=[a-z]{2})[-_]([A-Z][a-z]{3}|[A-Z]{2})(?![A-Za-z])")
# References are worth keeping even if a few of their lines are missing.
_LEAST_SHARE_OF_LINES = 0.9


def is_other_side(output: Path, source: Path) -> bool:
    """Whether the names differ only in their languages, and the files have as many lines.

    An earlier output of xlm's has both marks too, and is not counted.
    """
    is_named_so = _are_named_as_sides(_absolute(output), _absolute(source))
    if not is_named_so and not _are_named_as_sides(output.resolve(), source.resolve()):
        return False
    fewer, more = sorted([_line_count(output), _line_count(source)])
    if fewer < _LEAST_SHARE_OF_LINES * more:
        return False
    return not Cache().has("output", _identity(output))


def remember_output(output: Path) -> None:
    """Note that xlm has written this file, so that the same command can be run again."""
    if any(_sides_and_rest(path)[0] for path in (_absolute(output), output.resolve())):
        with suppress(StorageError):  # without a cache, the user is asked to delete it first
            Cache().json("output", _identity(output), lambda: True)


def _identity(output: Path) -> list[str]:
    return [str(output.resolve()), content_digest(output)]


def _absolute(path: Path) -> Path:
    """Unlike `resolve`, keep a link's own name."""
    return path.absolute().parent.resolve() / path.name


def _are_named_as_sides(output: Path, source: Path) -> bool:
    output_sides, output_rest = _sides_and_rest(output)
    source_sides, source_rest = _sides_and_rest(source)
    return bool(output_sides) and output_sides != source_sides and output_rest == source_rest


def _sides_and_rest(path: Path) -> tuple[list[str], list[str]]:
    """Split a path into the words that name a side, as in en/dev.txt or dev.en, and the rest."""
    name = f"{path.parent.name}/{unpacked_name(path).name}"
    sides = []
    rest = [os.fspath(path.parent.parent)]
    for word in re.findall(r"[^\W_]+", _SCRIPT_OR_REGION.sub("", name)):
        if word in _SIDE_NAMES or (suffix_language(word) and by_code(word)):
            sides.append(word)
        elif word != "txt":
            rest.append(word)
    return sides, rest


def _line_count(path: Path) -> int:
    with open_bytes(path) as file:
        return sum(1 for _ in file)
