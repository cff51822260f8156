"""Files to hand to someone: a checkpoint with only what inference needs, and an adapter."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from xlm.atomic import replacing, writing_to
from xlm.checkpoint import Checkpoint, describe_network, refuse_replacing_data
from xlm.config.sharing import without_folders
from xlm.errors import StorageError
from xlm.lexicon.lexicon import lexicons_from_state, lexicons_to_state
from xlm.paths import link_target, refuse_replacing
from xlm.privacy import Readers
from xlm.segments.verbatim import names_someone
from xlm.tasks.multitask import MultiTaskModel

log = logging.getLogger(__name__)

# What a model's file has beside its network. A checkpoint's other entries serve resuming.
_KEPT = ("epoch", "iteration", "best_loss", "calibration", "file_layouts", "untrained_head")


def inference_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    entries = {key: checkpoint.state[key] for key in _KEPT if key in checkpoint.state}
    untrained = {"epoch": 0, "iteration": 0, "best_loss": math.inf}  # as an imported model is
    return untrained | entries | {"progress": {"scores": checkpoint.scores}}


def write_model(
    network: MultiTaskModel, entries: Mapping[str, Any], model: Path, path: Path, overwrite: bool
) -> None:
    """Write the `network` that was opened from `model`, with its `inference_entries`."""
    weights = {name: weight.cpu() for name, weight in network.weights().items()}
    state = describe_network(network, weights) | dict(entries)
    hub_name = network.imported["name"] if network.imported else None
    state |= _impersonal(state, hub_name)
    state["base_lexicons"] = _without_addresses(state["base_lexicons"])
    adapters = state["adapters"]
    state["adapters"] = {name: shared_adapter(adapters[name], hub_name) for name in adapters}
    write_shared(state, path, model, overwrite)
    megabytes = path.stat().st_size / 1e6
    log.info("Wrote %s (%.1f MB). Try it with: xlm serve %s", path, megabytes, path)


def shared_adapter(state: Mapping[str, Any], hub_name: str | None) -> dict[str, Any]:
    """Return an adapter's state without the folders of the machine that trained it."""
    shared = dict(state) | _impersonal(state, hub_name)
    return shared | {"base": state["base"] | {"name": shared["args"]["init"]}}


def write_shared(state: Mapping[str, Any], path: Path, model: Path, overwrite: bool) -> None:
    """Write a file that is made of a `model`, whole or not at all, and as private as that."""
    with writing_to(path):
        if path.is_dir():
            raise StorageError(f"{path} is a folder. Name a file.")
        refuse_replacing(path, checkpoint=model)
        refuse_replacing_data(path, model)
        if path.exists() and not overwrite:
            raise StorageError(f"{path} exists. Name another file, or add --overwrite.")
    target = link_target(path)
    with replacing(target, Readers.of([model], target.parent), overwrite=overwrite) as file:
        torch.save(state, file)


def _impersonal(state: Mapping[str, Any], hub_name: str | None) -> dict[str, Any]:
    return {
        "args": without_folders(state["args"], hub_name),
        "lexicons": _without_addresses(state["lexicons"]),
    }


def _without_addresses(stored: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Links, addresses and telephone numbers are words to a lexicon, but it needs none of them."""
    lexicons = lexicons_from_state(stored)
    return lexicons_to_state({name: lexicons[name].without(names_someone) for name in lexicons})
