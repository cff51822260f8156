"""The checkpoint format, and finding and opening checkpoints without running code from them."""

import copy
import dataclasses
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from xlm.config import TrainOptions
from xlm.config.resolve import options_class, options_for, refuse_unnamed_code
from xlm.data.languages import Languages
from xlm.errors import CheckpointError, OptionError
from xlm.nn.transformer import TransformerConfig
from xlm.paths import user_path
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import Tokenizer
from xlm.upgrade import FORMAT, upgrade

BEST, LAST = "checkpoint_best.pt", "checkpoint_last.pt"
_ZIP = b"PK\x03\x04"
_KEYS = {"epoch", "iteration", "best_loss", "args", "weights", "model", "tokenizer", "languages"}


@dataclasses.dataclass(frozen=True)
class FileKind:
    """A versioned file format that `read_state` accepts: a checkpoint or an adapter."""

    name: str
    way_out: str  # advice for a user who names a file of another kind
    format_key: str
    format: int
    keys: set[str]


_CHECKPOINT = FileKind(
    "checkpoint",
    "Name a checkpoint_*.pt that `xlm train` wrote. An adapter's file goes after --adapter.",
    "format", FORMAT, _KEYS,
)  # fmt: skip


def periodic_checkpoints(folder: Path) -> list[Path]:
    """Return the files checkpoint_N.pt, oldest first."""
    matches = (re.fullmatch(r"checkpoint_(\d+)\.pt", path.name) for path in folder.glob("*.pt"))
    return [folder / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1]))]


def checkpoints_in(folder: Path) -> list[Path]:
    named = [folder / name for name in (BEST, LAST) if (folder / name).is_file()]
    return periodic_checkpoints(folder) + named


def is_hub_folder(path: Path) -> bool:
    return (path / "config.json").is_file() and not checkpoints_in(path)


def describe_network(network: MultiTaskModel, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    parts = network.tokenizer, network.languages, network.imported
    model = describe_model(network.options, network.transformer.config, weights, *parts)
    return model | {"adapters": network.earlier_adapters}


def describe_model(
    options: TrainOptions,
    config: TransformerConfig,
    weights: dict[str, torch.Tensor],
    tokenizer: Tokenizer,
    languages: Languages,
    imported: dict[str, Any] | None,
) -> dict[str, Any]:
    """Return the part of a checkpoint that inference needs."""
    return {
        "format": FORMAT,
        **describe_options(options),
        "model": dataclasses.asdict(config),
        "weights": weights,
        "tokenizer": tokenizer.to_state(),
        "vocabulary_digest": _vocabulary_digest(tokenizer),
        "languages": languages.to_state(),
        "imported": imported,
    }


def describe_options(options: TrainOptions) -> dict[str, Any]:
    task_options = [name for name in options.declared() if name not in TrainOptions.declared()]
    return {"args": options.to_dict(), "task_options": task_options}


def stored_options(state: Mapping[str, Any], kind: type[TrainOptions]) -> TrainOptions:
    """Return the saved options, less the task options that `kind` does not declare."""
    # The first release had no upper bound.
    args = {k: min(v, 10**9) if k == "vocab_size" else v for k, v in state["args"].items()}
    task_options = state.get("task_options", args)  # older checkpoints lack this key
    return kind.of({k: v for k, v in args.items() if k in kind.declared() or k not in task_options})


def _vocabulary_digest(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(json.dumps(tokenizer.tokens).encode()).hexdigest()


class Checkpoint:
    def __init__(self, path: Path, *, whole: bool = False) -> None:
        """Open a checkpoint. Its tensors are memory-mapped, unless it is read `whole`."""
        self.path = path
        self.state: dict[str, Any] = read_state(path, _CHECKPOINT, not whole and _can_map(path))

    @classmethod
    def in_memory(cls, path: Path, state: dict[str, Any], tokenizer: Tokenizer) -> "Checkpoint":
        """Wrap a `state` that is in memory. Its `tokenizer` is passed, as rebuilding is slow."""
        checkpoint = cls.__new__(cls)
        checkpoint.path, checkpoint.state, checkpoint.tokenizer = path, state, tokenizer
        return checkpoint

    @classmethod
    def find(cls, name: str | Path, *, latest: bool = False) -> "Checkpoint":
        """Open a file, or a run folder's best checkpoint (its `latest` one, for resuming)."""
        path = user_path(name)
        if not path.exists():
            raise CheckpointError(
                f"{name}: no such checkpoint or run folder. Check the path, or train a model first "
                "with `xlm train`."
            )
        if not path.is_dir():
            return cls(path, whole=latest)
        for preferred in (LAST,) if latest else (BEST, LAST):
            if (path / preferred).is_file():
                return cls(path / preferred, whole=latest)
        if not checkpoints_in(path):
            hint = " A Hugging Face model starts a new run with --init." * is_hub_folder(path)
            raise CheckpointError(
                f"{name} holds no checkpoint. Name a run's --savedir, or a file.{hint}"
            )
        newest = max(checkpoints_in(path), key=lambda file: peek(file)["iteration"])
        return cls(newest, whole=latest)

    def unpacking(self) -> AbstractContextManager[None]:
        return unpacking(self.path)

    @cached_property
    def options(self) -> TrainOptions:
        """The saved options, without a custom task's, since that would need its code imported."""
        return self.options_as(options_class())

    def options_as(self, kind: type[TrainOptions]) -> TrainOptions:
        try:
            with self.unpacking():
                return stored_options(self.state, kind)
        except OptionError as error:
            raise CheckpointError(
                f"{self.path} has settings that this xlm cannot use: {error} Try upgrading xlm."
            ) from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with self.unpacking():
            tokenizer = Tokenizer.from_state(self.state["tokenizer"])
            if _vocabulary_digest(tokenizer) != self.state["vocabulary_digest"]:
                raise ValueError("its vocabulary is not the one that its weights were trained with")
            return tokenizer

    @cached_property
    def languages(self) -> Languages:
        with self.unpacking():
            return Languages.from_state(self.state["languages"])

    @cached_property
    def config(self) -> TransformerConfig:
        with self.unpacking():
            return TransformerConfig(**self.state["model"])

    @property
    def imported(self) -> dict[str, Any] | None:
        """Metadata of the Hugging Face model that the weights come from, if any."""
        return self.state.get("imported")

    @property
    def earlier_adapters(self) -> dict[str, dict[str, Any]]:
        """The adapters of earlier runs, copied out of the memory-mapped file."""
        return copy.deepcopy(dict(self.state.get("adapters", {})))

    @property
    def scores(self) -> dict[str, float]:
        """The validation scores of these weights, if they were validated."""
        return dict(self.state.get("progress", {}).get("scores", {}))

    def network(self, task: str | None = None) -> MultiTaskModel:
        """Build the trained model. A custom task is imported only if `task` names it too."""
        if task is None:
            refuse_unnamed_code(self.options.task, str(self.path))
        elif task != self.options.task:
            raise OptionError(f"{self.path} was trained with --task {self.options.task}.")
        options = self.options_as(options_for(self.options.task))
        with self.unpacking(), torch.random.fork_rng(devices=[]):
            parts = (options, self.config, self.tokenizer, self.languages)
            network = MultiTaskModel(*parts, skip_init=True, imported=self.imported)
            network.load_weights(self.state["weights"])
        network.earlier_adapters = self.earlier_adapters
        for name, calibration in self.state.get("calibration", {}).items():
            network.by_name[name].calibration = calibration
        return network


def _can_map(path: Path) -> bool:
    """Whether mmap is safe: Windows cannot replace a mapped file, and torch needs a UTF-8 path."""
    return os.name == "posix" and os.fsencode(path) == str(path).encode(errors="ignore")


@contextmanager
def unpacking(path: Path) -> Iterator[None]:
    """Turn errors from missing or inconsistent entries into a CheckpointError about `path`."""
    try:
        yield
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} is damaged: {reason}. Use another.") from error


def peek(path: Path) -> dict[str, Any]:
    """Return a checkpoint's entries, without reading or verifying its tensors."""
    return read_state(path, _CHECKPOINT, _can_map(path), tensors=False)


def read_state(
    path: Path, kind: FileKind, mapped: bool = False, tensors: bool = True
) -> dict[str, Any]:
    foreign = CheckpointError(f"{path} is not an xlm {kind.name}. {kind.way_out}")
    cut_short = CheckpointError(
        f"{path} is cut short or damaged. Copy it again, or use another {kind.name} of that run."
    )
    try:
        with path.open("rb") as file:
            if not _ZIP.startswith(file.read(4)):
                raise foreign
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}.") from None
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load does not verify the checksums, and reading an entry does.
            damaged = tensors and archive.testzip()
            archive.read(archive.namelist()[0])
    except Exception as error:
        raise cut_short from error
    if damaged:
        raise cut_short
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # a pickle can fail in any way
        raise foreign from error
    if not isinstance(state, dict) or not isinstance(version := state.get(kind.format_key), int):
        raise foreign
    if version > kind.format:
        raise CheckpointError(
            f"{path} has the newer format {version}, and this xlm reads up to {kind.format}. "
            "Upgrade xlm."
        )
    if not state.keys() >= kind.keys:
        raise foreign
    with unpacking(path):
        return upgrade(state)
