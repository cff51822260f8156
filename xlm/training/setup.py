"""Setting up a new or resumed run: its options, data and model. The run directory is untouched."""

import dataclasses
import logging
import uuid
from dataclasses import dataclass
from pathlib import Path

import torch

from xlm import registry
from xlm.checkpoint import Checkpoint, checkpoints_in
from xlm.config import TrainOptions, flag
from xlm.config.resolve import AUTO, UserOptions, for_new_run
from xlm.config.train import ADAPTER_RATES, FINE_TUNING_RATES, TOKENIZER_KINDS
from xlm.errors import CheckpointError, OptionError
from xlm.loading import load_checkpoint, load_vocabulary
from xlm.paths import user_path
from xlm.registry import task_classes
from xlm.tasks.multitask import MultiTaskModel, network_config
from xlm.text.tokenizer import Tokenizer
from xlm.training import auto
from xlm.training.count_init import embed_counts, with_default
from xlm.training.loader import Data, find_data, pin_paths, prepare_data, with_options_from_files
from xlm.training.run_dir import RunDirectory
from xlm.training.state import Progress

log = logging.getLogger(__name__)

_PER_MACHINE = {"device", "gpu", "threads", "verbose", "savedir", "cache_dir", "re_training"}
_PER_MACHINE |= {"train", "valid", "preset", "init", "tokenizer", "embed_path", "teacher"}  # paths
_PER_MACHINE |= {"synthetic"}


@dataclass
class RunSetup:
    options: TrainOptions
    data: Data
    network: MultiTaskModel
    progress: Progress
    run_id: str
    resumed: Checkpoint | None
    origins: list[Path]  # files that the run starts from, which --overwrite must not delete
    notes: list[str]
    inherited_rows: int  # how many of the first tokens had embeddings before this run
    partly_frozen: list[str] = dataclasses.field(default_factory=list)  # frozen in those rows

    def essentials(self) -> dict[str, object]:
        """Return what must be equal on all ranks, keyed by its name in the error message."""
        settings = self.options.to_dict().items()
        return {
            "their data": self.data.digests,
            "their vocabulary": self.data.tokenizer.fingerprint,
            "the checkpoint that they resume": self.resumed and (self.run_id, self.progress.update),
            **{flag(name): value for name, value in settings if name not in _PER_MACHINE},
        }


def run_directory(user: UserOptions) -> RunDirectory:
    values = user.values
    resume = values.get("re_training", "auto")
    if "savedir" in values or resume == "auto":
        return RunDirectory(user_path(values.get("savedir", TrainOptions.savedir)))
    path = user_path(resume)
    return RunDirectory(path if path.is_dir() else path.parent)


def set_up_run(user: UserOptions, folder: Path) -> RunSetup:
    """Resolve the options, prepare the data and build the model, anew or from a checkpoint."""
    user = dataclasses.replace(user, flags=user.flags | {"savedir": str(folder)})
    resume = user.values.get("re_training")
    if resume == "auto":
        resume = folder if checkpoints_in(folder) else None
    if resume:
        from xlm.training.resuming import resumed_run  # it imports this module

        setup = resumed_run(user, Checkpoint.find(resume, latest=True))
    else:
        setup = _begin(user)
    if setup.options.freeze or setup.options.freezes_base:
        note, setup.partly_frozen = registry.hook("freeze")(setup.network, setup.inherited_rows)
        setup.notes.append(note)
    return setup


def _begin(user: UserOptions) -> RunSetup:
    init = load_checkpoint(user.values["init"]) if "init" in user.values else None
    imported = bool(init and init.imported)
    options = for_new_run(user, init.options_as(user.kind) if init else None, imported)
    options = with_options_from_files(checked(options, imported))
    is_auto = options.preset == AUTO
    options, chosen = auto.sized(options, user.flags) if is_auto else (options, [])
    vectors = options.embed_path and registry.hook("word_vectors")(
        options.embed_path, options.encoding
    )
    tokenizer = named_tokenizer(options.tokenizer)
    origins = [
        user_path(name) for name in (options.tokenizer, options.preset, options.embed_path) if name
    ]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(options.seed % 2**63)
        if init:
            check_vocabulary(tokenizer, init)
            origins.append(init.path)
            data, network, inherited_rows, notes = registry.hook("init")(init, options, user)
        else:
            inherited_rows, notes = 0, chosen
            data = with_default(prepare_data(options, *find_data(options), tokenizer))
            if is_auto and "translation" in options.task.split("+"):
                from xlm.training.auto_translation import selecting

                data = selecting(data, user.flags)
            config = network_config(options, len(data.tokenizer), len(data.languages.names))
            network = MultiTaskModel(data.options, config, data.tokenizer, data.languages)
            if data.options.count_init:
                embed_counts(network.transformer, data)
    if vectors:
        notes.append(vectors.initialize(network))
        inherited_rows = len(data.tokenizer)
    run_id, options = uuid.uuid4().hex, data.options
    return RunSetup(
        options, data, network, Progress(), run_id, None, origins, notes, inherited_rows
    )


def checked(options: TrainOptions, imported: bool) -> TrainOptions:
    """Run the checks that need no data, so that they fail early, and pin the data paths."""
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
    if options.teacher and not any(task.data_format().aligned for task in tasks.values()):
        raise OptionError(f"--teacher is for --task prompted or translation, not {options.task}.")
    slots = [slot for name, task in tasks.items() for slot in task.adapter_slots(name, options)]
    if len(options.adapters) > 1 and sorted(slots) != sorted(options.adapters):
        raise OptionError(
            "give one --adapter for the whole run, or one for each of its templates and other "
            f"tasks, by name: --adapter {' '.join(slots)}"
        )


def named_tokenizer(name: str | None) -> Tokenizer | None:
    if not name or name in TOKENIZER_KINDS:
        return None
    return load_vocabulary(name)[0]


def check_vocabulary(tokenizer: Tokenizer | None, checkpoint: Checkpoint) -> None:
    if tokenizer and tokenizer.fingerprint != checkpoint.tokenizer.fingerprint:
        raise CheckpointError(
            f"--tokenizer names another vocabulary than the one that {checkpoint.path} was "
            "trained with, so ids and weights would disagree. Leave --tokenizer out."
        )
