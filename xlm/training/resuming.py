"""--re-training: setting up a run from its checkpoint, and noticing what has changed since."""

import dataclasses
import logging
import math
import uuid
from pathlib import Path

import torch

from xlm import registry
from xlm.checkpoint import Checkpoint
from xlm.config.resolve import UserOptions, for_resume, refuse_unnamed_code
from xlm.errors import DataError
from xlm.tasks.multitask import MultiTaskModel, network_config
from xlm.training.loader import find_data, prepare_data
from xlm.training.setup import RunSetup, check_vocabulary, checked, named_tokenizer
from xlm.training.state import Progress

log = logging.getLogger(__name__)


def resumed_run(user: UserOptions, checkpoint: Checkpoint) -> RunSetup:
    flags, saved = user.flags, checkpoint.options_as(user.kind)
    if "task" not in flags:
        refuse_unnamed_code(saved.task, str(checkpoint.path))
    with checkpoint.unpacking():
        progress = Progress(**checkpoint.state["progress"])
        run_id, digests = checkpoint.state["run"], checkpoint.state["data"]
    spent = progress.spent_budgets(saved)
    options = checked(for_resume(user, saved, spent), bool(checkpoint.imported))
    repeated = "tokenizer" in flags and Path(flags["tokenizer"]).is_file()
    if options.tokenizer != saved.tokenizer or repeated:
        check_vocabulary(named_tokenizer(options.tokenizer), checkpoint)
    # A run of the first release may depend on guesses that the reader no longer makes.
    is_old = checkpoint.state.get("reader", 1) == 1
    old = registry.load("training.first_release") if is_old else None
    try:
        train, valid = (old and old.settled_sources(options, checkpoint)) or find_data(options)
    except DataError as error:
        raise DataError(
            f"resuming the {saved.task} run of {checkpoint.path}: {error} If its data has moved, "
            "name it again with --train and --valid. For a new run, choose another --savedir."
        ) from None
    languages = checkpoint.languages
    data = prepare_data(options, train, valid, checkpoint.tokenizer, languages.names)
    if (data.languages.names, {*data.languages.pairs}) != (languages.names, {*languages.pairs}):
        raise DataError(
            f"the data's languages differ from those of {checkpoint.path} "
            f"({', '.join(languages.names)}). Name them as before, or start a new run with --init."
        )

    notes = [
        f"resuming {checkpoint.path} at update {progress.update}, in epoch {progress.epoch + 1}"
    ]
    if old:
        digests = old.digests_if_read_alike(checkpoint, data, valid)
    if progress.spent_budgets(options) and data.digests != digests:
        log.warning("The data has changed since the checkpoint.")
        data = dataclasses.replace(data, digests=digests)  # nothing will be trained on it yet
    if data.digests["train"] != digests["train"]:
        log.warning("The training data has changed since the checkpoint; its epoch starts again.")
        progress.epoch_start = progress.update
    if data.digests["valid"] != digests["valid"]:
        log.warning("The validation data has changed, so the best score starts afresh.")
        progress = dataclasses.replace(
            progress, best_loss=math.inf, best_score=math.inf, score=None, scores={}, stalled=0
        )
        run_id = uuid.uuid4().hex  # so that the earlier checkpoints are kept, in a subfolder
    if spent and not progress.spent_budgets(options):
        notes.append("the run had finished: the rate warms up again and decays over the rest")
        progress.leg_update, progress.leg_seconds = progress.update, progress.seconds
        progress.stalled = progress.halvings = 0

    with checkpoint.unpacking(), torch.random.fork_rng(devices=[]):
        sizes = len(data.tokenizer), len(languages.names)
        config = network_config(options, *sizes, checkpoint.config)
        parts = config, data.tokenizer, data.languages
        network = MultiTaskModel(options, *parts, skip_init=True, imported=checkpoint.imported)
        network.load_weights(checkpoint.state["weights"])
    network.earlier_adapters = checkpoint.earlier_adapters
    rows, origins = checkpoint.state.get("inherited_rows", 0), [checkpoint.path]
    return RunSetup(options, data, network, progress, run_id, checkpoint, origins, notes, rows)
