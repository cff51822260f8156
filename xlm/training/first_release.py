"""Resuming a run of the first release, whose reader guessed where this one asks or knows better."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch

from xlm.checkpoint import Checkpoint
from xlm.config import TrainOptions
from xlm.data.formats import Source
from xlm.data.sniff import converter_of
from xlm.errors import DataError, listed
from xlm.training.loader import Data, find_data

log = logging.getLogger(__name__)


def settled_sources(
    options: TrainOptions, checkpoint: Checkpoint
) -> tuple[list[Source], list[Source]] | None:
    """Return the sources under the run's own languages, unless its files have changed."""
    stored = checkpoint.state["data"]["train"][: -1 if checkpoint.options.teacher else None]
    try:
        train, valid = find_data(options, checkpoint.languages.names)
    except DataError:
        return None
    if [source.digest for source in train] != stored:
        return None
    with suppress(DataError), warnings.catch_warnings(action="ignore"):
        if (meant := _languages(find_data(options)[0])) != _languages(train):
            log.warning(
                "This run has been misreading its files as %s, and goes on so, since its languages "
                "are fixed. A new run, also one with --init, reads them as %s.",
                _languages(train),
                meant,
            )
    return train, valid


def _languages(sources: Sequence[Source]) -> str:
    return listed("-".join(source.languages) for source in sources)


def digests_if_read_alike(
    checkpoint: Checkpoint, data: Data, valid: Sequence[Source]
) -> dict[str, list[str]]:
    """Return the checkpoint's digests, less those of the files that now give other rows."""
    stored: dict[str, list[str]] = dict(checkpoint.state["data"])
    before, now = checkpoint.languages.counts, data.languages.counts
    assert before is not None and now is not None
    if stored["train"] == data.digests["train"] and not torch.equal(before, now):
        log.warning("The release that began this run misread its files or held out too much.")
        return {"train": [], "valid": []}
    is_new = "reader" not in checkpoint.state
    if is_new and any(converter_of(p, s.options.encoding) for s in valid for p in s.paths):
        stored["valid"] = []
    return stored
