"""The checkpoint format, and finding and opening checkpoints without running code from them."""

import copy
import dataclasses
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from xlm.config import TrainOptions, options_class
from xlm.config.train import refuse_unnamed_code
from xlm.data.languages import Languages
from xlm.data.text_files import text_files
from xlm.errors import CheckpointError, OptionError, StorageError
from xlm.lexicon.lexicon import Lexicon, lexicons_from_state, lexicons_to_state
from xlm.nn.stock import edited_fingerprint, same_fingerprint
from xlm.nn.transformer import TransformerConfig
from xlm.paths import user_path
from xlm.tasks.lookup import options_for
from xlm.tasks.multitask import MultiTaskModel, WeightMismatch
from xlm.text.tokenizer import Tokenizer
from xlm.textfile import content_digest
from xlm.upgrade import FORMAT, upgrade

BEST = "checkpoint_best.pt"
LAST = "checkpoint_last.pt"
_ZIP_MAGIC = b"PK\x03\x04"  # torch.save writes a zip archive


@dataclasses.dataclass(frozen=True)
class FileKind:
    """A versioned file format that `read_state` accepts: a checkpoint or an adapter."""

    name: str
    way_out: str  # advice for a user who names a file of another kind
    format_key: str
    format: int
    keys: set[str]  # that every such file has


_CHECKPOINT = FileKind(
    name="checkpoint",
    way_out=(
        "Name a checkpoint_*.pt that `xlm train` wrote. An adapter's file goes after --adapter."
    ),
    format_key="format",
    format=FORMAT,
    keys={"epoch", "iteration", "best_loss", "args", "weights", "model", "tokenizer", "languages"},
)


# Finding checkpoints


def periodic_checkpoints(folder: Path) -> list[Path]:
    """Return the files checkpoint_N.pt, oldest first."""
    numbered = []
    for path in folder.glob("*.pt"):
        match = re.fullmatch(r"checkpoint_(\d+)\.pt", path.name)
        if match:
            numbered.append((int(match[1]), path))
    return [path for _, path in sorted(numbered)]


def checkpoints_in(folder: Path) -> list[Path]:
    named = [folder / name for name in (BEST, LAST) if (folder / name).is_file()]
    return periodic_checkpoints(folder) + named


def is_hub_folder(path: Path) -> bool:
    return (path / "config.json").is_file() and not checkpoints_in(path)


# Guarding a model's data


def refuse_replacing_data(output: Path, model: Path) -> None:
    """Raise if a checkpoint or a run, or one that it started from, has learnt from `output`."""
    if not os.path.isfile(output):  # noqa: PTH113 (it raises for no path)
        return
    for state in lineage(model):
        files = text_files(state["args"])
        is_named = any(file.samefile(output) for file in files)
        # The data may have moved since, so it is also known by its content.
        digests = state.get("file_layouts") or ()
        if is_named or (digests and content_digest(output) in digests):
            raise StorageError(
                f"the output would replace {output}, which the model was trained or validated on. "
                "Name another."
            )


def lineage(model: Path) -> Iterator[dict[str, Any]]:
    """Yield a model's entries, and those of each --init before it, as far as they can be read."""
    visited = set()
    # Opening the model itself reports what is wrong with it.
    with suppress(CheckpointError, OSError):
        while model not in visited:
            visited.add(model)
            checkpoints = checkpoints_in(model)
            state = peek(checkpoints[-1] if checkpoints else model)
            yield state
            if not state["args"].get("init"):
                return
            model = user_path(state["args"]["init"])


# Writing one


def describe_network(network: MultiTaskModel, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    state = describe_model(
        options=network.options,
        config=network.transformer.config,
        weights=weights,
        tokenizer=network.tokenizer,
        languages=network.languages,
        imported=network.imported,
    )
    state["adapters"] = network.earlier_adapters
    state["lexicons"] = lexicons_to_state(network.lexicons)
    state["base_lexicons"] = lexicons_to_state(network.base_lexicons)
    state["code_fingerprint"] = edited_fingerprint(network.transformer.config)
    return state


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
        "adapters": {},
        "lexicons": {},
        "base_lexicons": {},
        "code_fingerprint": None,  # The weights are for the stock code of xlm.nn.
    }


def describe_options(options: TrainOptions) -> dict[str, Any]:
    task_options = [name for name in options.declared() if name not in TrainOptions.declared()]
    return {"args": options.to_dict(), "task_options": task_options}


def _vocabulary_digest(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(json.dumps(tokenizer.tokens).encode()).hexdigest()


# Reading one


def stored_options(state: Mapping[str, Any], kind: type[TrainOptions]) -> TrainOptions:
    """Return the saved options, less the task options that `kind` does not declare."""
    unknown = set(state["task_options"]) - kind.declared().keys()
    return kind.of({name: value for name, value in state["args"].items() if name not in unknown})


class Checkpoint:
    def __init__(self, path: Path, *, whole: bool = False) -> None:
        """Open a checkpoint. Its tensors are memory-mapped, unless it is read `whole`."""
        self.path = path
        self.state = read_state(path, _CHECKPOINT, mapped=not whole and _can_map(path))

    @classmethod
    def in_memory(cls, path: Path, state: dict[str, Any], tokenizer: Tokenizer) -> "Checkpoint":
        """Wrap a `state` that is in memory. Its `tokenizer` is passed, as rebuilding is slow."""
        checkpoint = cls.__new__(cls)
        checkpoint.path = path
        checkpoint.state = state
        checkpoint.tokenizer = tokenizer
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
        preferred = [LAST] if latest else [BEST, LAST]
        for file_name in preferred:
            if (path / file_name).is_file():
                return cls(path / file_name, whole=latest)

        others = checkpoints_in(path)
        if not others:
            message = f"{name} holds no checkpoint. Name a run's --savedir, or a file."
            if is_hub_folder(path):
                message += " A Hugging Face model starts a new run with --init."
            raise CheckpointError(message)
        return cls(max(others, key=lambda file: peek(file)["iteration"]), whole=latest)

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
        with self.unpacking():
            metadata: dict[str, Any] | None = self.state["imported"]
            return metadata

    @property
    def earlier_adapters(self) -> dict[str, dict[str, Any]]:
        """The adapters of earlier runs, copied out of the memory-mapped file."""
        with self.unpacking():
            return copy.deepcopy(dict(self.state["adapters"]))

    @property
    def lexicons(self) -> dict[str, Lexicon]:
        with self.unpacking():
            return lexicons_from_state(self.state["lexicons"])

    @property
    def base_lexicons(self) -> dict[str, Lexicon]:
        with self.unpacking():
            return lexicons_from_state(self.state["base_lexicons"])

    @property
    def scores(self) -> dict[str, float]:
        """The validation scores of these weights, if they were validated."""
        if "progress" not in self.state:  # as in a model that has just been imported
            return {}
        with self.unpacking():
            return dict(self.state["progress"]["scores"])

    def check_code(self) -> None:
        """Refuse code that would compute something else with these weights than in training."""
        present = edited_fingerprint(self.config)
        with self.unpacking():
            stored = self.state["code_fingerprint"]
            if same_fingerprint(stored, present):
                return
        if stored is None:
            difference = "the stock model, and the code of xlm.nn has been edited or patched since"
        elif present is None:
            difference = "edited or patched code in xlm.nn, and this is the stock code"
        else:
            difference = "other edits of the code in xlm.nn than these"
        raise CheckpointError(
            f"{self.path} was trained with {difference}, so its weights would compute something "
            "else. Use the code that trained it, or train a new model with this code."
        )

    def network(self, task: str | None = None) -> MultiTaskModel:
        """Build the trained model. A custom task is imported only if `task` names it too."""
        if task is None:
            refuse_unnamed_code(self.options.task, str(self.path))
        elif task != self.options.task:
            raise OptionError(f"{self.path} was trained with --task {self.options.task}.")
        options = self.options_as(options_for(self.options.task))
        with self.unpacking(), torch.random.fork_rng(devices=[]):
            network = MultiTaskModel(
                options,
                self.config,
                self.tokenizer,
                self.languages,
                skip_init=True,
                imported=self.imported,
            )
            network.load_weights(self.state["weights"])
        self.check_code()
        network.earlier_adapters = self.earlier_adapters
        network.lexicons.update(self.lexicons)
        network.base_lexicons = self.base_lexicons
        # Only the best checkpoint of a finished run is calibrated.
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
    except WeightMismatch as error:
        raise CheckpointError(
            f"the weights in {path} do not fit the model that this code builds, as in {error}. If "
            "the model's code has changed since it was trained, use the code that trained it. "
            "Otherwise the file is damaged."
        ) from error
    except KeyError as error:
        raise CheckpointError(f"{path} is damaged: it lacks {error}. Use another.") from error
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise CheckpointError(f"{path} is damaged: {error}. Use another.") from error


def peek(path: Path) -> dict[str, Any]:
    """Return a checkpoint's entries, without reading or verifying its tensors."""
    return read_state(path, _CHECKPOINT, mapped=_can_map(path), verify_tensors=False)


def read_state(
    path: Path, kind: FileKind, mapped: bool = False, verify_tensors: bool = True
) -> dict[str, Any]:
    """Return a file's entries, in today's format."""
    foreign = CheckpointError(f"{path} is not an xlm {kind.name}. {kind.way_out}")
    try:
        with path.open("rb") as file:
            head = file.read(len(_ZIP_MAGIC))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}.") from None
    if not _ZIP_MAGIC.startswith(head):  # a file with only part of the magic is cut short
        raise foreign
    if not _is_intact(path, verify_tensors):
        raise CheckpointError(
            f"{path} is cut short or damaged. Copy it again, or use another {kind.name} of that "
            "run."
        )
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # a pickle can fail in any way
        raise foreign from error

    if not isinstance(state, dict) or not isinstance(state.get(kind.format_key), int):
        raise foreign
    version = state[kind.format_key]
    if version > kind.format:
        raise CheckpointError(
            f"{path} has the newer format {version}, and this xlm reads up to {kind.format}. "
            "Upgrade xlm."
        )
    if not state.keys() >= kind.keys:
        raise foreign
    with unpacking(path):
        return upgrade(state)


def _is_intact(path: Path, verify_tensors: bool) -> bool:
    """torch.load does not verify the archive's checksums, and reading an entry does."""
    try:
        with zipfile.ZipFile(path) as archive:
            archive.read(archive.namelist()[0])  # the pickle, which describes the rest
            return not verify_tensors or archive.testzip() is None
    except Exception:  # a damaged archive can fail in any way
        return False
