"""The files that a run's text comes from. What the run writes is as private as they are."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xlm.config import TrainOptions
from xlm.config.train import DATA_OPTIONS
from xlm.data.cache import Cache
from xlm.data.sources import split_spec
from xlm.errors import DataError
from xlm.paths import find_files, user_path

# A model, a vocabulary or word vectors hold the words of the text that they were made from.
_MODEL_OPTIONS = ("init", "teacher", "tokenizer", "embed_path")


def text_files(values: Mapping[str, Any]) -> list[Path]:
    """Return the existing files that these options name: data, models and vocabularies."""
    files = []
    for name in DATA_OPTIONS:
        for spec in values.get(name) or ():
            files += _data_files(spec)
    for name in _MODEL_OPTIONS:
        if not values.get(name):
            continue
        path = user_path(values[name])
        with suppress(OSError):
            if path.is_file():
                files.append(path)
            elif path.is_dir():
                files += [*path.glob("checkpoint_*.pt"), *path.glob("tokenizer.json")]
    return files


def _data_files(spec: str) -> list[Path]:
    files = []
    # Reading the data reports what is wrong with it.
    with suppress(DataError), warnings.catch_warnings(action="ignore"):
        _, patterns = split_spec(spec)
        for pattern in patterns:
            with suppress(DataError, OSError):
                files += find_files(pattern)
    return files


def cache_of(options: TrainOptions) -> Cache:
    """Return a run's cache, whose entries only those can read who can read its text."""
    return Cache(options.cache_dir, text_files(options.to_dict()))
