"""From the user's flags to a run that is ready for its next update. Nothing is written yet."""

import dataclasses
import logging
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from xlm.checkpoint import Checkpoint, checkpoints_in
from xlm.config import TrainOptions, flag
from xlm.config.layers import for_new_run, for_resume, refuse_unnamed_code, with_preset
from xlm.config.templates import templates_of
from xlm.config.train import ADAPTER_RATES, FINE_TUNING_RATES, TOKENIZER_KINDS
from xlm.data.vectors import VectorFile
from xlm.errors import CheckpointError, DataError, OptionError
from xlm.opening import load_vocabulary, open_checkpoint
from xlm.tasks import task_classes
from xlm.tasks.network import Network, network_config
from xlm.text.tokenizer import Tokenizer
from xlm.training.data import Data, find_data, pin_paths, pin_templates, prepare_data
from xlm.training.embeddings import start_from_vectors
from xlm.training.folder import RunFolder
from xlm.training.freezing import freeze
from xlm.training.inheriting import inherit
from xlm.training.progress import Progress

log = logging.getLogger(__name__)

_OF_A_MACHINE = {"device", "gpu", "threads", "verbose", "savedir", "cache_dir", "re_training"}
_OF_A_MACHINE |= {"train", "valid", "preset", "init", "tokenizer", "embed_path", "teacher"}  # paths


@dataclass
class Start:
    options: TrainOptions
    data: Data
    network: Network
    progress: Progress
    run_id: str
    resumed: Checkpoint | None
    origins: list[Path]  # files that the run starts from, which must never be dropped
    notes: list[str]
    inherited_rows: int  # how many of the first tokens had embeddings before this run

    def essentials(self) -> dict[str, object]:
        """What all processes of a run must have alike, by its name in a message."""
        settings = self.options.to_dict().items()
        return {
            "their data": self.data.digests,
            "their vocabulary": self.data.tokenizer.fingerprint,
            "the checkpoint that they resume": self.resumed and (self.run_id, self.progress.update),
            **{flag(name): value for name, value in settings if name not in _OF_A_MACHINE},
        }


def run_folder(flags: Mapping[str, Any]) -> RunFolder:
    values = with_preset(flags)
    resume = values.get("re_training", "auto")
    if "savedir" in values or resume == "auto":
        return RunFolder(Path(values.get("savedir", TrainOptions.savedir)).expanduser())
    path = Path(resume).expanduser()
    return RunFolder(path if path.is_dir() else path.parent)


def start_run(flags: Mapping[str, Any], folder: RunFolder) -> Start:
    flags = {**flags, "savedir": str(folder.path)}
    resume = with_preset(flags).get("re_training")
    if resume == "auto":
        resume = folder.path if checkpoints_in(folder.path) else None
    return _resume(flags, Checkpoint.find(resume, latest=True)) if resume else _begin(flags)


def _set_up(options: TrainOptions, imported: bool) -> TrainOptions:
    """Make the checks that need no data, so that they fail at once."""
    check_tasks(options)
    if options.threads:
        torch.set_num_threads(options.threads)
    usual = FINE_TUNING_RATES[options.optimizer] if imported else options.usual_lr
    usual = ADAPTER_RATES[options.optimizer] if options.freezes_base else usual
    if not 1 / 30 <= options.peak_lr / usual <= 10:
        log.warning("--lr %g is far from %s's usual %g.", options.lr, options.optimizer, usual)
    return pin_paths(options)


def check_tasks(options: TrainOptions) -> None:
    tasks = task_classes(options.task)
    for task in tasks.values():
        task.check(options)
    prompted = [name for name, task in tasks.items() if task.reads_records]
    if options.template and not prompted:
        raise OptionError(f"--template is for --task prompted, not {options.task}.")
    if options.teacher and not prompted and not any(t.reads_pairs for t in tasks.values()):
        raise OptionError(f"--teacher is for --task prompted or translation, not {options.task}.")
    if len(options.adapters) > 1:
        served = [*(name for name in tasks if name not in prompted), *templates_of(options)]
        if sorted(served) != sorted(options.adapters):
            raise OptionError(
                "give one --adapter for the whole run, or one for each of its templates and other "
                f"tasks, by name: --adapter {' '.join(served)}"
            )


def new_options(
    flags: Mapping[str, Any], init: TrainOptions | None, imported: bool
) -> TrainOptions:
    """`init` are the options of the model that the run starts from, which may be `imported`."""
    task = TrainOptions.task
    if with_preset(flags).get("template"):
        task = "prompted"
    elif (
        init
        and (imported or init.adapter or init.template or init.table_name_len)
        and ":" not in init.task
    ):
        task = init.task  # BERT is not to become causal unasked
    tasks = task_classes(with_preset(flags).get("task", task)).values()
    if not any(each.reads_tables for each in tasks):
        for name in (name for name in flags if name.startswith("table_")):
            if flags[name] != getattr(TrainOptions, name):
                raise OptionError(f"{flag(name)} is for --task table.")
    usual = {name: value for each in tasks for name, value in each.defaults.items()}
    inherited = init.to_dict() if init else None
    return for_new_run(flags, inherited, imported, usual | {"task": task})


def _begin(flags: Mapping[str, Any]) -> Start:
    init_name = with_preset(flags).get("init")
    init = open_checkpoint(init_name) if init_name else None
    imported = bool(init and init.imported)
    options = new_options(flags, init.options if init else None, imported)
    options = pin_templates(_set_up(options, imported))
    vectors = VectorFile(options.embed_path, options.encoding) if options.embed_path else None
    tokenizer = _named_tokenizer(options.tokenizer)
    origins = [Path(name).expanduser() for name in (options.tokenizer, options.preset) if name]
    if init:
        _check_vocabulary(tokenizer, init)
        _refuse_new_vocabulary(flags, init)
        origins.append(init.path)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(options.seed % 2**63)
        if init:
            data, network, inherited_rows, notes = inherit(init, options)
        else:
            inherited_rows, notes = 0, []
            data = prepare_data(options, *find_data(options), tokenizer)
            config = network_config(options, len(data.tokenizer), len(data.languages.names))
            network = Network(data.options, config, data.tokenizer, data.languages)
    if vectors:
        notes.append(start_from_vectors(network, vectors))
        inherited_rows = len(data.tokenizer)
    notes += freeze(network, inherited_rows)
    run_id, options = uuid.uuid4().hex, data.options
    return Start(options, data, network, Progress(), run_id, None, origins, notes, inherited_rows)


def _named_tokenizer(name: str | None) -> Tokenizer | None:
    return load_vocabulary(name)[0] if name and name not in TOKENIZER_KINDS else None


def _check_vocabulary(tokenizer: Tokenizer | None, checkpoint: Checkpoint) -> None:
    if tokenizer and tokenizer.fingerprint != checkpoint.tokenizer.fingerprint:
        raise CheckpointError(
            f"--tokenizer names another vocabulary than the one that {checkpoint.path} was "
            "trained with, so ids and weights would disagree. Leave --tokenizer out."
        )


def _refuse_new_vocabulary(flags: Mapping[str, Any], init: Checkpoint) -> None:
    saved = init.options.to_dict() | {"tokenizer": init.options.tokenizer_name}
    for name in ("tokenizer", "vocab_size", "min_freq", "embed_path"):
        is_file = name == "tokenizer" and flags.get(name) not in TOKENIZER_KINDS
        if name in flags and not is_file and (flags[name] != saved[name] or name == "embed_path"):
            raise OptionError(
                f"--init takes its vocabulary from {init.path}. "
                f"Leave out --{name.replace('_', '-')}."
            )


def _resume(flags: Mapping[str, Any], checkpoint: Checkpoint) -> Start:
    saved = checkpoint.options
    if "task" not in flags:
        refuse_unnamed_code(saved.task, str(checkpoint.path))
    with checkpoint.unpacking():
        progress = Progress(**checkpoint.state["progress"])
        run_id, digests = checkpoint.state["run"], checkpoint.state["data"]
    spent = progress.spent_budgets(saved)
    options = _set_up(for_resume(flags, saved.to_dict(), spent), bool(checkpoint.imported))
    repeated = "tokenizer" in flags and Path(flags["tokenizer"]).is_file()
    if options.tokenizer != saved.tokenizer or repeated:
        _check_vocabulary(_named_tokenizer(options.tokenizer), checkpoint)
    try:
        sources = find_data(options)
    except DataError as error:
        raise DataError(
            f"resuming the {saved.task} run of {checkpoint.path}: {error} If its data has moved, "
            "name it again with --train and --valid. For a new run, choose another --savedir."
        ) from None
    languages = checkpoint.languages
    data = prepare_data(options, *sources, checkpoint.tokenizer, languages.names)
    if (data.languages.names, {*data.languages.pairs}) != (languages.names, {*languages.pairs}):
        raise DataError(
            f"the data's languages differ from those of {checkpoint.path} "
            f"({', '.join(languages.names)}). Name them as before, or start a new run with --init."
        )

    notes = [
        f"resuming {checkpoint.path} at update {progress.update}, in epoch {progress.epoch + 1}"
    ]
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
        network = Network(options, *parts, blank=True, imported=checkpoint.imported)
        network.load_weights(checkpoint.state["weights"])
    network.kept = checkpoint.kept
    rows, origins = checkpoint.state.get("inherited_rows", 0), [checkpoint.path]
    notes += freeze(network, rows)
    return Start(options, data, network, progress, run_id, checkpoint, origins, notes, rows)
