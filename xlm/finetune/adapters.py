"""Adapters apart from their base model: extracting one, its file format, and loading it."""

import dataclasses
import hashlib
import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from xlm.atomic import replacing, writing_to
from xlm.checkpoint import FileKind, describe_options, read_state, stored_options, unpacking
from xlm.config.train import refuse_unnamed_code
from xlm.data.languages import Languages
from xlm.errors import CheckpointError, OptionError, StorageError
from xlm.nn.transformer import ADAPTERS, VOCABULARY_WEIGHTS
from xlm.paths import refuse_replacing, user_path
from xlm.tasks.lookup import options_for
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FORMAT = 1
_KEYS = {"name", "base", "args", "rows", "writes", "added", "languages", "weights"}
_FILE = FileKind(
    "adapter", "Write one with `xlm export --as adapter`.", "adapter_format", FORMAT, _KEYS
)

State = dict[str, Any]


def base_fingerprint(network: MultiTaskModel) -> str:
    """Hash the base model, but not the rows that importing appends, whose rounding may vary."""
    digest = hashlib.sha256(json.dumps(tokens := network.tokenizer.splitter.tokens).encode())
    for name, weight in sorted(network.transformer.state_dict().items()):
        if not name.startswith(ADAPTERS):
            weight = weight[: len(tokens)] if name in VOCABULARY_WEIGHTS else weight
            digest.update(f"{name}{tuple(weight.shape)}".encode())
            digest.update(weight.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def take_out(network: MultiTaskModel, name: str, fingerprint: str) -> State:
    """Return the state of one adapter that `network` trains, with its tasks and its template."""
    options, config = network.options, network.transformer.config
    changes: dict[str, Any] = {"adapter": (f"{name}:{options.adapters[name]}",)}
    if len(options.adapters) > 1:
        slots = {
            slot: {"task": task, **own}
            for task, each in network.by_name.items()
            for slot, own in each.adapter_slots(task, options).items()
        }
        # Options that only the other adapters needed go back to their defaults.
        unset = {key: options.declared()[key].default for own in slots.values() for key in own}
        changes |= unset | slots[name]
    options = dataclasses.replace(options, **changes)
    own = (
        f"transformer.{ADAPTERS}{name}.",
        *(f"tasks.{t.replace('.', '_')}." for t in options.task.split("+")),
    )
    return {
        "adapter_format": FORMAT,
        "name": name,
        "base": {"fingerprint": fingerprint, "name": options.init},
        **describe_options(options),
        "rows": config.adapter_rows,
        "writes": config.adapter_writes,
        "added": network.tokenizer.added,
        "languages": network.languages.to_state(),
        "weights": {n: w.cpu().clone() for n, w in network.weights().items() if n.startswith(own)},
    }


class Adapters:
    """Builds and caches a network for each adapter of a model. All share the base weights."""

    def __init__(
        self, network: MultiTaskModel, path: Path, stored: MultiTaskModel | None = None
    ) -> None:
        """`stored` has the weights that adapters know, if those of `network` are rounded."""
        if stored:
            self._fingerprint = base_fingerprint(stored)
        self._network, self._path = network, path
        self._mounted: dict[object, MultiTaskModel] = {}

    @property
    def names(self) -> list[str]:
        return [*self._network.earlier_adapters, *self._network.options.adapters]

    @cached_property
    def _fingerprint(self) -> str:
        return base_fingerprint(self._network)

    def network(self, adapter: str) -> MultiTaskModel:
        """Return the network for an adapter, given by its name or by its file's path."""
        name, path = adapter.replace("-", "_"), user_path(adapter)
        if name not in self.names and not path.is_file():
            own = f"one of this model's ({', '.join(self.names)}), nor " * bool(self.names)
            raise OptionError(
                f"--adapter {adapter} is not {own}a file from `xlm export --as adapter`."
            )
        key = name if name in self.names else (path.resolve(), path.stat().st_mtime_ns)
        if key not in self._mounted:
            state = self._state(name) if name in self.names else self._read(path)
            with unpacking(self._path if name in self.names else path):
                self._mounted[key] = self._mount(state)
        return self._mounted[key]

    def _state(self, name: str) -> State:
        return self._network.earlier_adapters.get(name) or take_out(
            self._network, name, self._fingerprint
        )

    def _read(self, path: Path) -> State:
        state = read_state(path, _FILE)
        with unpacking(path):
            if state["base"]["fingerprint"] != self._fingerprint:
                is_joint = state["args"]["train_base"]
                was = "together with its base" if is_joint else f"on {state['base']['name']}"
                raise CheckpointError(
                    f"{path} was trained {was}, and {self._path} has other weights. Use that base, "
                    "or the checkpoint that the adapter came from."
                )
        return state

    @torch.inference_mode(False)
    def _mount(self, state: State) -> MultiTaskModel:
        base, task = self._network, state["args"]["task"]
        if not {*task.split("+")} <= {*base.by_name}:
            refuse_unnamed_code(task, f"the adapter {state['name']}")
        options = stored_options(state, options_for(task))
        config = dataclasses.replace(
            base.transformer.config,
            adapters=tuple(options.adapters.items()),
            adapter_rows=state["rows"],
            adapter_writes=state["writes"],
        )
        tokenizer = Tokenizer(base.tokenizer.splitter, state["added"])
        with torch.random.fork_rng(devices=[]):
            parts = options, config, tokenizer, Languages.from_state(state["languages"])
            network = MultiTaskModel(*parts, skip_init=True, imported=base.imported)
        weights = base.transformer.named_parameters()
        shared = {f"transformer.{n}": w for n, w in weights if not n.startswith(ADAPTERS)}
        network.load_weights(state["weights"], shared)
        return network.to(base.transformer.device).eval()

    def export(self, adapter: str | None, path: Path, overwrite: bool) -> None:
        trained = list(self._network.options.adapters)
        name = adapter.replace("-", "_") if adapter else trained[0] if len(trained) == 1 else None
        if not self.names:
            raise CheckpointError(
                f"{self._path} has no adapter. One is trained with --adapter NAME."
            )
        if name is None or name not in self.names:
            raise OptionError(f"choose --adapter among this model's: {', '.join(self.names)}.")
        with writing_to(path):
            if path.is_dir():
                raise StorageError(f"{path} is a folder. Name a file, such as {name}.adapter.")
            refuse_replacing(path, checkpoint=self._path)
            if path.exists() and not overwrite:
                raise StorageError(f"{path} exists. Name another file, or add --overwrite.")
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            torch.save(self._state(name), file)
        size = path.stat().st_size / 1e6
        log.info("Wrote %s (%.2f MB). Use it with its base: --adapter %s", path, size, path)
