"""Options as they stand in what users share: files keep their names, and lose their folders."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from xlm.config.train import DATA_OPTIONS

_PATH_OPTIONS = (
    "savedir",
    "cache_dir",
    "re_training",
    "preset",
    "init",
    "teacher",
    "tokenizer",
    "embed_path",
)
# What may come before a path: its languages, as in en,de=, or a template's name.
_NAMES = re.compile(r"[\w,-]+=")
# A run stores its data's paths as absolute ones. Any other comma is part of a name.
_BETWEEN_PATHS = re.compile(r",(?=[/\\]|[A-Za-z]:[/\\])")


def without_folders(values: Mapping[str, Any], hub_name: str | None) -> dict[str, Any]:
    """Return a run's options for others to see. The `hub_name` of its base is no path."""
    shared = dict(values)
    for name in DATA_OPTIONS:
        if values.get(name):
            shared[name] = [_data_without_folders(spec) for spec in values[name]]
    for name in _PATH_OPTIONS:
        if values.get(name) and values[name] != hub_name:
            shared[name] = file_name(values[name])
    if values.get("template"):
        shared |= _templates_without_folders(values["template"], values.get("template_text", ()))
    return shared


def file_name(path: str) -> str:
    """Return the last part of a path, which may come from another system."""
    if Path(path) == Path.home():
        return "~"  # Its name is the user's.
    return PureWindowsPath(path).name or "."


def _split_names(argument: str) -> tuple[str, str]:
    names = _NAMES.match(argument)
    if not names:
        return "", argument
    return names[0], argument[names.end() :]


def _data_without_folders(spec: str) -> str:
    languages, paths = _split_names(spec)
    return languages + ",".join(file_name(path) for path in _BETWEEN_PATHS.split(paths))


def _templates_without_folders(
    arguments: Sequence[str], texts: Sequence[str]
) -> dict[str, list[str]]:
    """A template's stored text is looked up by its path, so both must change alike."""
    short_sources: dict[str, str] = {}
    short_arguments = []
    for argument in arguments:
        name, source = _split_names(argument)
        if source not in short_sources:
            short_source = file_name(source)
            if short_source in short_sources.values():  # one file name, in two folders
                name = name or f"{short_source.removesuffix('.toml')}="
                short_source = f"{len(short_sources) + 1}-{short_source}"
            short_sources[source] = short_source
        short_arguments.append(name + short_sources[source])

    short_texts = []
    for text in texts:
        template = json.loads(text)
        template["source"] = short_sources.get(template["source"], file_name(template["source"]))
        short_texts.append(json.dumps(template))
    return {"template": short_arguments, "template_text": short_texts}
