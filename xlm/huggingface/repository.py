"""The files of a Hugging Face model, in a folder or on the hub. No code is ever fetched or run."""

import errno
import glob
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xlm.errors import CheckpointError, require
from xlm.paths import user_path

# These are downloaded first, so that a model that xlm cannot run costs no download of weights.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# In order of preference. Many models have both, and only one is downloaded.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# A full disk, a folder of someone else's, a read-only disk: no fault of the hub or the network.
_STORAGE_ERRORS = (errno.ENOSPC, errno.EACCES, errno.EROFS)
_QUOTED_CHARACTERS = 120  # of the hub client's messages, which run to several paragraphs


class Repository:
    """A folder of a model's files. For a model on the hub, it is a snapshot in the hub's cache."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = user_path(name)
        self.is_local = self.path.is_dir()
        if self.is_local:
            self._folder = self.path
        else:
            self._folder = _download(name, _SMALL_FILES, "config and tokenizer")
        self.config = self.json("config.json")
        if not self.config:
            raise CheckpointError(f"{name} has no config.json, so it is no transformers model.")

    def fetch(self, names: Sequence[str], what: str) -> None:
        """Make further files available, if the model has them. `what` names them in an error."""
        if self.is_local:
            return
        # A snapshot's folder is named after its commit, from which all files must come. With
        # config.json among them, the client does not warn that nothing matched.
        _download(self.name, ["config.json", *names], what, revision=self._folder.name)

    def file(self, name: str) -> Path | None:
        """Return the path of a small or a fetched file, or None if the model lacks it."""
        path = self._folder / name
        return path if path.is_file() else None

    def json(self, name: str) -> dict[str, Any]:
        """Return a JSON file's object, or {} if there is no such file."""
        path = self.file(name)
        if path is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise self.damaged(name, error) from error
        if not isinstance(content, dict):
            raise self.damaged(name, "it is not a JSON object")
        return content

    def weights(self) -> dict[str, Tensor]:
        """Return the state dict, under transformers' names."""
        for name in _WEIGHT_FILES:
            index_name = f"{name}.index.json"  # A large model has this, and shards that it lists.
            self.fetch([name, index_name], "weights")
            path = self.file(name)
            if path:
                return self._read_weights(path)
            index = self.json(index_name)
            if index:
                return self._read_shards(index)

        message = f"{self.name} has no {' or '.join(_WEIGHT_FILES)}."
        if not self.is_local:
            message += " If you are offline, they may not have been downloaded yet."
        raise CheckpointError(message)

    def _read_shards(self, index: dict[str, Any]) -> dict[str, Tensor]:
        # The index is a stranger's, so it must not lead out of the folder.
        shards = sorted({Path(shard).name for shard in index.get("weight_map", {}).values()})
        self.fetch(shards, "weights")
        weights: dict[str, Tensor] = {}
        for shard in shards:
            path = self.file(shard)
            if path is None:
                raise self.damaged(shard, "it is missing")
            weights |= self._read_weights(path)
        return weights

    def _read_weights(self, path: Path) -> dict[str, Tensor]:
        safetensors = require("safetensors.torch", "reading a Hugging Face model")
        try:
            if path.suffix == ".safetensors":
                return dict(safetensors.load_file(path))
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # A pickle can fail in any way.
            reason = "it is cut short, is a Git LFS pointer, or holds more than tensors"
            raise self.damaged(path.name, reason) from error

    def damaged(self, file: str, reason: object) -> CheckpointError:
        return CheckpointError(f"cannot use {file} of {self.name}: {reason}. Get the file again.")


def _download(model: str, names: Sequence[str], what: str, revision: str | None = None) -> Path:
    """Download those of the named files that the model has, and return their folder."""
    # The user may have meant a path, so each message says that there is none.
    not_local = f"{model}: no such checkpoint or run folder, and"
    purpose = f"{not_local} looking for it on Hugging Face"
    hub = require("huggingface_hub", purpose, error=CheckpointError)
    hub_errors = require("huggingface_hub.errors", purpose, error=CheckpointError)
    patterns = [glob.escape(name) for name in names]
    try:
        return Path(hub.snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # A transfer can fail in many ways, as can the disk.
        if isinstance(error, OSError) and error.errno in _STORAGE_ERRORS:
            raise CheckpointError(
                f"cannot store the {what} of {model}: {error}. Set HF_HOME to another folder."
            ) from error
        is_offline = isinstance(error, hub_errors.LocalEntryNotFoundError)
        fault = "cannot be reached for" if is_offline else "does not give"
        raise CheckpointError(
            f"{not_local} Hugging Face {fault} its {what} "
            f"({_first_line(error.__cause__ or error)}). Check the name and the network; a "
            "private or gated model needs `hf auth login`. Or download the model elsewhere, "
            "and name its folder."
        ) from error


def _first_line(error: BaseException) -> str:
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".")[:_QUOTED_CHARACTERS]
