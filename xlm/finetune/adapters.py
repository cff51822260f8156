"""Adapters apart from their base model: extracting one, its file format, and loading it.

The layers themselves are in `xlm.nn.adapters`.
"""

import dataclasses
import hashlib
import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from xlm.checkpoint import (
    FileKind,
    describe_options,
    read_state,
    stored_options,
    unpacking,
)
from xlm.config import TrainOptions
from xlm.config.train import refuse_unnamed_code
from xlm.data.languages import Languages
from xlm.errors import CheckpointError, OptionError
from xlm.lexicon.lexicon import lexicons_from_state, lexicons_to_state
from xlm.nn.transformer import ADAPTERS, VOCABULARY_WEIGHTS
from xlm.paths import user_path
from xlm.portable import shared_adapter, write_shared
from xlm.prompted.task import PromptedLM
from xlm.prompted.templates import templates_of
from xlm.tasks.base import Task
from xlm.tasks.lookup import options_for
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import TranslationLM
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FORMAT = 1
_ADAPTER_FILE = FileKind(
    name="adapter",
    way_out="Write one with `xlm export --as adapter`.",
    format_key="adapter_format",
    format=FORMAT,
    keys={"name", "base", "args", "rows", "writes", "added", "languages", "weights"},
)

# What `take_out` returns. An adapter's file holds one, and a checkpoint one for each earlier run.
State = dict[str, Any]


def base_fingerprint(network: MultiTaskModel) -> str:
    """Hash the base model. Adapter files store the result, so what is hashed must not change."""
    tokens = network.tokenizer.splitter.tokens
    digest = hashlib.sha256(json.dumps(tokens).encode())
    for name, weight in sorted(network.transformer.state_dict().items()):
        if name.startswith(ADAPTERS):
            continue
        if name in VOCABULARY_WEIGHTS:
            # The rows that importing appends are computed, and their rounding varies by machine.
            weight = weight[: len(tokens)]
        digest.update(f"{name}{tuple(weight.shape)}".encode())
        digest.update(weight.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def adapter_slots(name: str, task: type[Task], options: TrainOptions) -> dict[str, dict[str, Any]]:
    """Map each part of a task that can have an adapter to the options that select only that part.

    Each template of a prompted task is such a part. Any other task is one, under its `name`.
    """
    if not issubclass(task, PromptedLM):
        return {name: {}}
    slots = {}
    for slot, template in templates_of(options).items():
        slots[slot] = {
            "template": (f"{slot}={template.source}",),
            "template_text": (template.text,),
        }
    return slots


def take_out(network: MultiTaskModel, name: str, fingerprint: str) -> State:
    """Return the state of one adapter that `network` trains, with its tasks and its template."""
    options = _options_of_adapter(network, name)
    # Beside the adapter's layers go the weights of its tasks, such as a classifier's head.
    prefixes = [f"transformer.{ADAPTERS}{name}."]
    for task_name in options.task.split("+"):
        prefixes.append(f"tasks.{task_name.replace('.', '_')}.")
    weights = {}
    for weight_name, weight in network.weights().items():
        if weight_name.startswith(tuple(prefixes)):
            weights[weight_name] = weight.cpu().clone()
    calibration = {}
    lexicons = {}
    for task_name in options.task.split("+"):
        task = network.by_name[task_name]
        calibration[task_name] = dict(task.calibration)
        if isinstance(task, TranslationLM):
            lexicons = lexicons_to_state(network.lexicons)

    config = network.transformer.config
    return {
        "adapter_format": FORMAT,
        "name": name,
        "base": {"fingerprint": fingerprint, "name": options.init},
        **describe_options(options),
        "rows": config.adapter_rows,
        "writes": config.adapter_writes,
        "added": network.tokenizer.added,
        "languages": network.languages.to_state(),
        "weights": weights,
        "lexicons": lexicons,
        "calibration": calibration,
    }


def _options_of_adapter(network: MultiTaskModel, name: str) -> TrainOptions:
    """Return the options of a run that had trained only this adapter."""
    options = network.options
    changes: dict[str, Any] = {"adapter": (f"{name}:{options.adapters[name]}",)}
    if len(options.adapters) == 1:
        return dataclasses.replace(options, **changes)

    # Each of several adapters serves one task or one template, which some options select.
    selections = {}
    for task_name, task in network.by_name.items():
        for adapter_name, selection in adapter_slots(task_name, type(task), options).items():
            selections[adapter_name] = {"task": task_name, **selection}
    # Options that only the other adapters needed go back to their defaults.
    for selection in selections.values():
        for option in selection:
            changes[option] = options.declared()[option].default
    changes |= selections[name]
    return dataclasses.replace(options, **changes)


class Adapters:
    """Builds and caches a network for each adapter of a model. All share the base weights."""

    def __init__(
        self, network: MultiTaskModel, path: Path, unrounded: MultiTaskModel | None = None
    ) -> None:
        """If `network` was rounded for inference, `unrounded` has the weights as stored."""
        self._network = network
        self._path = path
        if unrounded is not None:
            # Hash it now, so that a second copy of the model need not stay in memory.
            self._fingerprint = base_fingerprint(unrounded)
        self._mounted_by_name: dict[str, MultiTaskModel] = {}
        self._mounted_by_file: dict[tuple[Path, int], MultiTaskModel] = {}

    @property
    def names(self) -> list[str]:
        """The adapters that the checkpoint holds: those of earlier runs, then its own run's."""
        return [*self._network.earlier_adapters, *self._network.options.adapters]

    @cached_property
    def _fingerprint(self) -> str:
        return base_fingerprint(self._network)

    def network(self, adapter: str) -> MultiTaskModel:
        """Return the network for an adapter, given by its name or by its file's path."""
        name = _stored_name(adapter)
        if name in self.names:
            return self._network_by_name(name)
        path = user_path(adapter)
        if path.is_file():
            return self._network_by_file(path)

        expected = "a file from `xlm export --as adapter`"
        if self.names:
            expected = f"one of this model's ({', '.join(self.names)}), nor {expected}"
        raise OptionError(f"--adapter {adapter} is not {expected}.")

    def _network_by_name(self, name: str) -> MultiTaskModel:
        if name not in self._mounted_by_name:
            state = self._state(name)
            with unpacking(self._path):
                self._mounted_by_name[name] = self._mount(state)
        return self._mounted_by_name[name]

    def _network_by_file(self, path: Path) -> MultiTaskModel:
        version = (path.resolve(), path.stat().st_mtime_ns)  # A rewritten file is read again.
        if version not in self._mounted_by_file:
            state = read_state(path, _ADAPTER_FILE)
            with unpacking(path):
                self._check_base(state, path)
                self._mounted_by_file[version] = self._mount(state)
        return self._mounted_by_file[version]

    def _state(self, name: str) -> State:
        if name in self._network.earlier_adapters:
            return self._network.earlier_adapters[name]
        return take_out(self._network, name, self._fingerprint)

    def _check_base(self, state: State, path: Path) -> None:
        if state["base"]["fingerprint"] == self._fingerprint:
            return
        if state["args"]["train_base"]:
            how = "together with its base"
        else:
            how = f"on {state['base']['name']}"
        raise CheckpointError(
            f"{path} was trained {how}, and {self._path} has other weights. Use that base, "
            "or the checkpoint that the adapter came from."
        )

    # The network is cached, so it must not be made of tensors that only inference mode can use.
    @torch.inference_mode(False)
    def _mount(self, state: State) -> MultiTaskModel:
        """Build a network from the adapter's weights and the very tensors of the base."""
        base = self._network
        task = state["args"]["task"]
        if not set(task.split("+")).issubset(base.by_name):
            # A custom task's name is a module to import, which a file alone must not cause.
            refuse_unnamed_code(task, f"the adapter {state['name']}")
        options = stored_options(state, options_for(task))
        config = dataclasses.replace(
            base.transformer.config,
            adapters=tuple(options.adapters.items()),
            adapter_rows=state["rows"],
            adapter_writes=state["writes"],
        )
        with torch.random.fork_rng(devices=[]):  # Building it must not disturb a seeded caller.
            network = MultiTaskModel(
                options=options,
                config=config,
                tokenizer=Tokenizer(base.tokenizer.splitter, state["added"]),
                languages=Languages.from_state(state["languages"]),
                skip_init=True,
                imported=base.imported,
            )

        shared = {}
        for name, weight in base.transformer.named_parameters():
            if not name.startswith(ADAPTERS):
                shared[f"transformer.{name}"] = weight
        network.load_weights(state["weights"], shared)
        network.lexicons.update(lexicons_from_state(state["lexicons"]))
        for name, calibration in state.get("calibration", {}).items():
            network.by_name[name].calibration = calibration
        return network.to(base.transformer.device).eval()

    def export(self, adapter: str | None, path: Path, overwrite: bool) -> None:
        """Write an adapter's file. Without a name, it is the one that the last run trained."""
        name = self._name_to_export(adapter)
        imported = self._network.imported
        state = shared_adapter(self._state(name), imported["name"] if imported else None)
        write_shared(state, path, self._path, overwrite)
        megabytes = path.stat().st_size / 1e6
        log.info("Wrote %s (%.2f MB). Use it with its base: --adapter %s", path, megabytes, path)

    def _name_to_export(self, adapter: str | None) -> str:
        if not self.names:
            raise CheckpointError(
                f"{self._path} has no adapter. One is trained with --adapter NAME."
            )
        last_trained = list(self._network.options.adapters)
        if adapter and _stored_name(adapter) in self.names:
            return _stored_name(adapter)
        if not adapter and len(last_trained) == 1:
            return last_trained[0]
        raise OptionError(f"choose --adapter among this model's: {', '.join(self.names)}.")


def _stored_name(adapter: str) -> str:
    """Spell a name as `TrainOptions.adapters` does: it names a module, so it has no hyphens."""
    return adapter.replace("-", "_")
