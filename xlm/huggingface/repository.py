"""The files of a Hugging Face model, in a folder or on the hub. No code is ever fetched or run."""

import errno
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xlm.errors import CheckpointError, require
from xlm.paths import user_path

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Repository:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, user_path(name)
        self.is_local = self.path.is_dir()
        self.config = self.json("config.json")
        if not self.config:
            raise CheckpointError(f"{name} has no config.json, so it is no transformers model.")

    def file(self, name: str) -> Path | None:
        if self.is_local:
            return self.path / name if (self.path / name).is_file() else None
        return self._download(name)

    def _download(self, name: str) -> Path | None:
        missing = f"{self.name}: no such checkpoint or run folder, and"
        hub = require(
            "huggingface_hub", f"{missing} looking for it on Hugging Face", error=CheckpointError
        )
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except Exception as error:  # a transfer can fail in many ways, as can the disk
            is_offline = isinstance(error, hub.errors.LocalEntryNotFoundError)
            is_absent = isinstance(error, hub.errors.EntryNotFoundError)
            if is_absent and (not is_offline or _is_known_absent(hub, self.name, name, error)):
                return None
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
                advice = "Set HF_HOME to another folder."
                raise CheckpointError(f"cannot store {name}: {error}. {advice}") from error
            fault = "cannot be reached for" if is_offline else "does not give"
            raise CheckpointError(
                f"{missing} Hugging Face {fault} its {name} "
                f"({_first_line(error.__cause__ or error)}). Check the name and the network; a "
                "private or gated model needs `hf auth login`. Or download the model elsewhere, "
                "and name its folder."
            ) from error

    def json(self, name: str) -> dict[str, Any]:
        """Return a JSON file's object, or {} if there is no such file."""
        try:
            found = json.loads(path.read_bytes()) if (path := self.file(name)) else {}
        except (OSError, ValueError) as error:
            raise self.damaged(name, error) from error
        if not isinstance(found, dict):
            raise self.damaged(name, "it is not a JSON object")
        return found

    def weights(self) -> dict[str, Tensor]:
        failure = None
        for name in _WEIGHT_FILES:
            try:
                path = self.file(name)
            except CheckpointError as error:  # offline, another format may be in the cache
                path, failure = None, failure or error
            if path:
                return self._read(path)
            if index := self.json(f"{name}.index.json"):
                weights: dict[str, Tensor] = {}
                for shard in sorted({*index.get("weight_map", {}).values()}):
                    if not (path := self.file(Path(shard).name)):
                        raise self.damaged(shard, "it is missing")
                    weights |= self._read(path)
                return weights
        raise failure or CheckpointError(f"{self.name} has no {' or '.join(_WEIGHT_FILES)}.")

    def _read(self, path: Path) -> dict[str, Tensor]:
        safetensors = require("safetensors.torch", "reading a Hugging Face model")
        try:
            if path.suffix == ".safetensors":
                return dict(safetensors.load_file(path))
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # a pickle can fail in any way
            reason = "it is cut short, is a Git LFS pointer, or holds more than tensors"
            raise self.damaged(path.name, reason) from error

    def damaged(self, file: str, reason: object) -> CheckpointError:
        return CheckpointError(f"cannot use {file} of {self.name}: {reason}. Get the file again.")


def _is_known_absent(hub: Any, model: str, name: str, error: Exception) -> bool:
    """Whether the model lacks this file. Offline, that looks like one not yet downloaded."""
    response = getattr(error.__cause__, "response", None)
    is_404 = getattr(response, "status_code", None) == 404  # a mirror's lacks the hub's error code
    if is_404 or hub.try_to_load_from_cache(model, name) is not None:  # the cache remembers a 404
        return name != "config.json"
    # A server that answers with another error is not offline, and settings can change the ids.
    return response is None and name not in ("config.json", "tokenizer.json", *_WEIGHT_FILES)


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")[:120]
