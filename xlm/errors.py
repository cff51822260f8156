"""The errors that the library raises. Each message names the cause and the fix."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class XLMError(Exception):
    """Base class of every error that a user can fix."""


class OptionError(XLMError):
    """An option is unknown, out of range, or in conflict with another."""


class DataError(XLMError):
    """A corpus, prompt or vector file is missing or cannot be read as meant."""


class CheckpointError(XLMError):
    """A checkpoint or vocabulary is missing, damaged, or unfit for what was asked of it."""


class StorageError(XLMError):
    """The run folder, the cache or an output file cannot be written."""


class TrainingError(XLMError):
    """Training cannot go on: it diverged or ran out of memory."""


class XLMWarning(UserWarning):
    """A prompt was answered or a file was read, but perhaps not as meant."""


def is_out_of_memory(error: Exception) -> bool:
    """torch reports it as a RuntimeError, which is worded differently on each device."""
    if isinstance(error, MemoryError):
        return True
    # The last is what MPS says of a single tensor that is too large.
    wordings = ("can't allocate memory", "out of memory", "Invalid buffer size")
    return any(wording in str(error) for wording in wordings)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence to append to a message, if `word` looks like a slip for a known one."""
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    if not matches:
        return ""
    return f" Did you mean {matches[0]}?"


def listed(items: Iterable[str], most: int = 24) -> str:
    """Join items with commas, but count the rest of a long list."""
    all_items = list(items)
    text = ", ".join(all_items[:most])
    if len(all_items) > most:
        text += f" and {len(all_items) - most:,} more"
    return text


def require(
    module: str, purpose: str, extra: str = "hub", error: type[XLMError] = OptionError
) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        package = module.partition(".")[0]
        raise error(
            f"{purpose} needs the package {package}, from the `{extra}` extra. "
            f"In xlm's folder, run: pip install '.[{extra}]'"
        ) from cause


def warn(message: str) -> None:
    warnings.warn(message, XLMWarning, stacklevel=2)
