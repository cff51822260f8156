"""Setting up a new or resumed run: its options, data and model. The run folder is untouched."""

import dataclasses
import logging
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from xlm.backtranslation.guards import refuse_swapped
from xlm.checkpoint import Checkpoint, checkpoints_in
from xlm.config import TrainOptions, flag
from xlm.config.train import (
    ADAPTER_RATES,
    DATA_OPTIONS,
    FINE_TUNING_RATES,
    TOKENIZER_KINDS,
    refuse_unnamed_code,
)
from xlm.data.formats import stored_files_from
from xlm.data.languages import Languages
from xlm.errors import CheckpointError, DataError, OptionError, listed
from xlm.finetune import init as finetune
from xlm.finetune.adapters import adapter_slots
from xlm.finetune.freezing import freeze
from xlm.finetune.word_vectors import VectorFile
from xlm.loading import load_checkpoint, load_vocabulary
from xlm.nn.device import pick_device
from xlm.paths import user_path
from xlm.tasks.defaults import Data
from xlm.tasks.lookup import task_classes
from xlm.tasks.multitask import MultiTaskModel, network_config
from xlm.text.tokenizer import Tokenizer
from xlm.training import auto, count_init
from xlm.training.data import (
    Sources,
    find_data,
    learn_tokenizer,
    options_from_files,
    pinned_paths,
    prepare_data,
    require_sound_data,
)
from xlm.training.lexicons import align_words
from xlm.training.resolve import (
    InitModel,
    UserOptions,
    draft_options,
    resolve,
    resolve_resumed,
    stated_values,
)
from xlm.training.state import Progress
from xlm.training.unused import Run, refuse_unused

log = logging.getLogger(__name__)

# Options that may differ between the machines of one run: their own settings, and paths.
_PER_MACHINE = {"device", "gpu", "threads", "verbose", "savedir", "cache_dir", "re_training"}
_PATHS = {*DATA_OPTIONS, "preset", "init", "tokenizer", "embed_path", "teacher"}
# Outside these multiples of its default, a learning rate is likely meant for another optimizer.
_LOWEST_LIKELY_RATE = 1 / 30
_HIGHEST_LIKELY_RATE = 10


@dataclass
class RunSetup:
    options: TrainOptions
    data: Data
    network: MultiTaskModel
    notes: list[str] = field(default_factory=list)  # for the header
    inherited_rows: int = 0  # how many of the first tokens had embeddings before this run
    slow_embeddings: bool = False  # whether a lower rate keeps what --count-init has put there
    partly_frozen: list[str] = field(default_factory=list)  # weights frozen only in those rows
    origins: list[Path] = field(default_factory=list)  # inputs that --overwrite must not delete
    progress: Progress = field(default_factory=Progress)
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    resumed: Checkpoint | None = None

    def essentials(self) -> dict[str, object]:
        """Return what must be equal on all ranks, keyed by its name in the error message."""
        resumed_from = (self.run_id, self.progress.update) if self.resumed else None
        facts: dict[str, object] = {
            "their data": self.data.digests,
            "their vocabulary": self.data.tokenizer.fingerprint,
            "the checkpoint that they resume": resumed_from,
        }
        for name, value in self.options.to_dict().items():
            if name not in _PER_MACHINE | _PATHS:
                facts[flag(name)] = value
        return facts


def run_folder(user: UserOptions) -> Path:
    """Return --savedir, which for a resumed run defaults to its checkpoint's folder."""
    values = user.values
    resume = values.get("re_training", "auto")
    if "savedir" in values or resume == "auto":
        return user_path(values.get("savedir", TrainOptions.savedir))
    path = user_path(resume)
    return path if path.is_dir() else path.parent


def set_up_run(user: UserOptions, folder: Path) -> RunSetup:
    """Resolve the options, prepare the data and build the model, anew or from a checkpoint."""
    user = user.with_flags({"savedir": str(folder)})
    resume = user.values.get("re_training")
    if resume == "auto":
        resume = folder if checkpoints_in(folder) else None
    # Building a model draws random numbers. The caller's own sequence is left as it was.
    with torch.random.fork_rng(devices=[]):
        if resume:
            setup = _resume(user, Checkpoint.find(resume, latest=True))
        else:
            setup = _begin(user.with_sample_sizes())
    if setup.options.freeze or setup.options.freezes_base:
        note, setup.partly_frozen = freeze(setup.network, setup.inherited_rows)
        setup.notes.append(note)
    return setup


# A new run


def _begin(user: UserOptions) -> RunSetup:
    checkpoint = load_checkpoint(user.values["init"]) if "init" in user.values else None
    init = InitModel.of(checkpoint, user.kind) if checkpoint else None
    user = check_and_pin(user, init)
    draft = draft_options(user, init)
    _apply_threads(draft)
    _warn_of_rate(draft, imported=init is not None and init.imported)
    vectors = VectorFile(draft.embed_path, draft.encoding) if draft.embed_path else None

    torch.default_generator.manual_seed(draft.seed % 2**63)
    if checkpoint and init:
        setup = _from_trained_model(user, draft, checkpoint, init)
    else:
        setup = _from_scratch(user, draft)
    for task in setup.network.by_name.values():
        task.check_lengths(setup.data, user.chosen)
    if not draft.trust_data:
        refuse_swapped(setup.data, setup.data.synthetic)
    notes, links = align_words(setup.network, setup.data, checkpoint)
    setup.notes += notes
    if setup.options.count_init:
        count_init.embed_counts(setup.network.transformer, setup.data.train, setup.options, links)
    if vectors:
        setup.notes.append(vectors.initialize(setup.network))
        setup.inherited_rows = len(setup.data.tokenizer)
    for name in (draft.tokenizer, draft.preset, draft.embed_path):
        if name:
            setup.origins.append(user_path(name))
    return setup


def check_and_pin(user: UserOptions, init: InitModel | None) -> UserOptions:
    """Run the checks that need no data, and fix what the user's files are: paths and templates."""
    _check_tasks(draft_options(user, init))
    user = user.with_flags(pinned_paths(user.values, user.values.get("cache_dir")))
    draft = draft_options(user, init)
    _check_teacher(draft)
    return user.with_flags(options_from_files(draft))


def _find_new_data(draft: TrainOptions) -> Sources:
    sources = find_data(draft)
    if not draft.is_stage:
        refuse_unused([Run(draft, sources)])
    require_sound_data(draft, sources)
    return sources


def _from_scratch(user: UserOptions, draft: TrainOptions) -> RunSetup:
    tokenizer = _named_tokenizer(draft.tokenizer)
    sources = _find_new_data(draft)
    stated = stated_values(user, init=None)

    fitted: dict[str, Any] = {}
    rules = auto.rules_of(draft)
    text_size = auto.measure(sources.train, sources.cache) if rules else None
    if rules and text_size:
        machine = auto.Machine.of(pick_device(draft.device))
        has_budget = auto.has_budget(stated)
        fitted = auto.fit(
            draft, rules, text_size, machine, has_budget=has_budget, preset=user.preset
        )
    if tokenizer is None:
        size = (fitted | stated).get("vocab_size", draft.vocab_size)
        tokenizer = learn_tokenizer(draft, sources, size)
    data = prepare_data(draft, sources, tokenizer)
    fitted["count_init"] = count_init.is_suited(draft, data.train)
    if rules and (fitted | stated)["count_init"]:
        fitted["topic_share"] = rules.topic_share
        fitted["link_weight"] = rules.link_weight
    fitted |= _task_defaults(draft, data, init=None)
    options = resolve(user, None, fitted)

    config = network_config(options, len(data.tokenizer), len(data.languages.names))
    is_tuned = options.architecture == "llama" and options.weight_init == "tuned"
    if is_tuned and not config.has_tuned_init:  # only an edit of the config's defaults does that
        raise OptionError(
            "the tuned initialization does not fit these attention heads. Give --weight-init "
            "standard to this run, and to those that you compare it with."
        )
    network = MultiTaskModel(options, config, data.tokenizer, data.languages)
    setup = RunSetup(options, data, network)
    setup.slow_embeddings = count_init.has_slow_embeddings(options)
    if text_size:
        chosen = _as_flags(options, [name for name in fitted if name not in stated])
        if chosen:
            setup.notes.append(f"fitted to {text_size} of text: {chosen}")
    return setup


def _from_trained_model(
    user: UserOptions, draft: TrainOptions, checkpoint: Checkpoint, init: InitModel
) -> RunSetup:
    _check_vocabulary(_named_tokenizer(draft.tokenizer), checkpoint)
    notes = finetune.check_start(checkpoint, draft, user.flags)
    sources = _find_new_data(draft)

    text = finetune.TrainingText(sources.train, sources.held_out, sources.cache, draft.lang_alpha)
    fitted = finetune.vocabulary_defaults(checkpoint.tokenizer, draft, text)
    chosen = fitted | user.values
    reshaped, vocabulary_notes = finetune.reshape_vocabulary(
        checkpoint.tokenizer,
        text,
        strip_accents=chosen.get("strip_accents", draft.strip_accents),
        extend_by=chosen.get("extend_vocab", draft.extend_vocab),
        trim_to=draft.trim_keep if draft.trim_vocab else None,
    )
    # Languages that have embeddings keep their places.
    known_languages = checkpoint.languages.names if draft.lang_embed else ()
    data = prepare_data(draft, sources, reshaped.tokenizer, known_languages)
    data = dataclasses.replace(data, context=init.context)
    if init.translates:
        notes += _lost_pairs_notes(checkpoint.languages, data.languages)
    fitted |= _task_defaults(draft, data, checkpoint.options)
    options = resolve(user, init, fitted)

    network = _empty_network(options, data, checkpoint)
    adapter_notes = finetune.load_weights(network, checkpoint, reshaped)
    return RunSetup(
        options,
        data,
        network,
        notes=notes + vocabulary_notes + adapter_notes,
        inherited_rows=finetune.inherited_rows(network, checkpoint),
        origins=[checkpoint.path],
    )


def _lost_pairs_notes(before: Languages, now: Languages) -> list[str]:
    """A model soon forgets a pair that it is not trained on, so it does not go on offering it."""
    kept = set(map(frozenset, now.pairs))
    lost = ["-".join(pair) for pair in before.pairs if frozenset(pair) not in kept]
    if not lost:
        return []
    return [
        f"the --init model's languages are not kept: this model will not translate {listed(lost)}. "
        "To keep a pair, name its data in --train too, with the same language names"
    ]


def _task_defaults(draft: TrainOptions, data: Data, init: TrainOptions | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for task in task_classes(draft.task).values():
        defaults |= task.defaults_for(draft, data, init)
    return defaults


def _as_flags(options: TrainOptions, names: list[str]) -> str:
    """Write options as the user would type them, but for lists and those that are off."""
    words = []
    for name in names:
        value = getattr(options, name)
        if value is True:
            words.append(flag(name))
        elif value and not isinstance(value, tuple):
            words.append(f"{flag(name)} {value}")
    return " ".join(words)


def _empty_network(options: TrainOptions, data: Data, checkpoint: Checkpoint) -> MultiTaskModel:
    """Build a model of the checkpoint's architecture, for its weights to be loaded into."""
    languages = data.languages
    config = network_config(options, len(data.tokenizer), len(languages.names), checkpoint.config)
    return MultiTaskModel(
        options, config, data.tokenizer, languages, skip_init=True, imported=checkpoint.imported
    )


# A resumed run


def _resume(user: UserOptions, checkpoint: Checkpoint) -> RunSetup:
    saved = checkpoint.options_as(user.kind)
    if "task" not in user.flags:
        refuse_unnamed_code(saved.task, str(checkpoint.path))
    if "optimizer" not in checkpoint.state:
        raise CheckpointError(
            f"{checkpoint.path} holds a model, and not the state of its run. To train it further, "
            "start a new run with --init."
        )
    with checkpoint.unpacking():
        progress = Progress(**checkpoint.state["progress"])
        run_id = checkpoint.state["run"]
        slow_embeddings = checkpoint.state["slow_embeddings"]
    spent = progress.spent_budgets(saved)
    options = _resumed_options(user, saved, spent, checkpoint)

    sources = _find_data_again(options, checkpoint)
    require_sound_data(options, sources)
    data = prepare_data(options, sources, checkpoint.tokenizer, checkpoint.languages.names)
    _require_same_languages(data.languages, checkpoint)
    notes = [
        f"resuming {checkpoint.path} at update {progress.update}, in epoch {progress.epoch + 1}"
    ]

    changed = _changed_data(data, checkpoint)
    is_finished = bool(progress.spent_budgets(options))
    if changed and is_finished:
        log.warning("The data has changed since the checkpoint.")
        # Nothing will be trained on it yet, so a later resume must notice the change again.
        data = dataclasses.replace(data, digests=_digests_before_change(data, checkpoint))
    if "train" in changed and not is_finished:
        log.warning("The training data has changed since the checkpoint; its epoch starts again.")
        progress.epoch_start = progress.update
    if "valid" in changed and not is_finished:
        log.warning("The validation data has changed, so the best score starts afresh.")
        progress.forget_validations()
        run_id = uuid.uuid4().hex  # so that the earlier checkpoints are kept, in a subfolder
    if spent and not is_finished:
        notes.append("the run had finished: the rate warms up again and decays over the rest")
        progress.extend()

    with checkpoint.unpacking():
        network = _empty_network(options, data, checkpoint)
        network.load_weights(checkpoint.state["weights"])
    if "train" in changed and not is_finished:
        _check_new_data(user, sources, data, network, checkpoint)
        # Only the checkpoint still has the words that came with --init.
        notes += align_words(network, data, checkpoint if options.init else None).notes
    else:
        align_words(network, data, checkpoint, recount=False)
    checkpoint.check_code()
    network.earlier_adapters = checkpoint.earlier_adapters
    return RunSetup(
        options,
        data,
        network,
        notes=notes,
        inherited_rows=checkpoint.state["inherited_rows"],
        origins=[checkpoint.path],
        slow_embeddings=slow_embeddings,
        progress=progress,
        run_id=run_id,
        resumed=checkpoint,
    )


def _resumed_options(
    user: UserOptions, saved: TrainOptions, spent: list[str], checkpoint: Checkpoint
) -> TrainOptions:
    values = vars(saved) | user.values
    options = resolve_resumed(
        user.with_flags(pinned_paths(user.values, values["cache_dir"])), saved, spent
    )
    _check_tasks(options)
    _check_teacher(options)
    _apply_threads(options)
    _warn_of_rate(options, imported=bool(checkpoint.imported))
    # A file that is named again may have been replaced since.
    is_named_again = "tokenizer" in user.flags and Path(user.flags["tokenizer"]).is_file()
    if is_named_again or options.tokenizer != saved.tokenizer:
        _check_vocabulary(_named_tokenizer(options.tokenizer), checkpoint)
    return options


def _find_data_again(options: TrainOptions, checkpoint: Checkpoint) -> Sources:
    # The run goes on reading its files as it did, unless the user now says how to read them.
    stored_files = {}
    saved = checkpoint.options
    with checkpoint.unpacking():
        digests = checkpoint.state["data"]
        trained_digests = frozenset(digests["train"] + digests["valid"])
        if (options.columns, options.encoding) == (saved.columns, saved.encoding):
            stored_files = stored_files_from(checkpoint.state["file_layouts"])
    try:
        sources = find_data(options, stored_files, trained_digests)
    except DataError as error:
        raise DataError(
            f"resuming the {options.task} run of {checkpoint.path}: {error} If its data has moved, "
            "name it again with --train and --valid. For a new run, choose another --savedir."
        ) from None

    # If it has read de.txt without a language, or a tagged file as plain lines, it goes on so too.
    if _count_new(sources):
        with suppress(DataError):
            literal = find_data(options, stored_files, trained_digests, literal=True)
            if _count_new(literal) < _count_new(sources):
                return literal
    return sources


def _count_new(sources: Sources) -> int:
    """Count the files that the resumed run has not read in this way."""
    new = [source for source in sources.train + sources.valid if not source.is_resumed]
    return sum(len(source.paths) for source in new)


def _check_new_data(
    user: UserOptions, sources: Sources, data: Data, network: MultiTaskModel, checkpoint: Checkpoint
) -> None:
    """Ask what a new run would, but only of the data that the resumed one has not had."""
    if not _count_new(sources):
        return
    if not network.options.is_stage:
        refuse_unused([Run(network.options, sources)])
    new_data = dataclasses.replace(
        data,
        train=data.train.only(lambda source: not source.is_resumed),
        synthetic=data.synthetic.only(lambda source: not source.is_resumed),
        context=InitModel.of(checkpoint, user.kind).context,
    )
    try:
        for task in network.by_name.values():
            task.check_lengths(new_data, user.chosen)
    except DataError as error:
        raise DataError(
            f"{error} A resumed run keeps its limits: for higher ones, start a new run with "
            f"--init {checkpoint.path}."
        ) from None


def _require_same_languages(languages: Languages, checkpoint: Checkpoint) -> None:
    trained = checkpoint.languages
    if languages.names == trained.names and set(languages.pairs) == set(trained.pairs):
        return
    specs = [f"{first},{second}=FILE,FILE" for first, second in trained.pairs]
    paired = {name for pair in trained.pairs for name in pair}
    specs += [f"{name}=FILE" for name in trained.names if name not in paired]
    raise DataError(
        f"the data's languages differ from those of {checkpoint.path} ({listed(trained.names)}). "
        f"Name its files with them, as in --train {' '.join(specs[:3])}, or start a new run with "
        "--init."
    )


def _changed_data(data: Data, checkpoint: Checkpoint) -> set[str]:
    """Return which of "train" and "valid" differ from what the checkpoint was trained with."""
    with checkpoint.unpacking():
        stored = checkpoint.state["data"]
        changed = {split for split in data.digests if data.digests[split] != stored[split]}
    if not changed and _is_read_differently(data, checkpoint):
        log.warning("The same files now give other rows than when the run began.")
        return {"train", "valid"}
    return changed


def _is_read_differently(data: Data, checkpoint: Checkpoint) -> bool:
    before = checkpoint.languages.counts
    now = data.languages.counts
    assert before is not None and now is not None
    return not torch.equal(before, now)


def _digests_before_change(data: Data, checkpoint: Checkpoint) -> dict[str, list[str]]:
    stored: dict[str, list[str]] = checkpoint.state["data"]
    if stored == data.digests:  # the files are the same, and only their reading has changed
        return {"train": [], "valid": []}
    return stored


# Checks


def _check_tasks(options: TrainOptions) -> None:
    tasks = task_classes(options.task)
    slots: list[str] = []
    for name, task in tasks.items():
        task.check(options)
        slots += adapter_slots(name, task, options)
    if options.teacher and not any(task.data.aligned for task in tasks.values()):
        raise OptionError(f"--teacher is for --task prompted or translation, not {options.task}.")
    if len(options.adapters) > 1 and sorted(slots) != sorted(options.adapters):
        raise OptionError(
            "give one --adapter for the whole run, or one for each of its templates and other "
            f"tasks, by name: --adapter {' '.join(slots)}"
        )


def _check_teacher(options: TrainOptions) -> None:
    if not options.teacher:
        return
    if Path(options.teacher).resolve().parent == user_path(options.savedir).resolve():
        raise OptionError("the run would replace its --teacher. Choose another --savedir.")


def _apply_threads(options: TrainOptions) -> None:
    if options.threads:
        torch.set_num_threads(options.threads)


def _warn_of_rate(options: TrainOptions, imported: bool) -> None:
    if options.freezes_base:
        default = ADAPTER_RATES[options.optimizer]
    elif imported:
        default = FINE_TUNING_RATES[options.optimizer]
    else:
        default = options.default_lr
    if not _LOWEST_LIKELY_RATE <= options.peak_lr / default <= _HIGHEST_LIKELY_RATE:
        log.warning("--lr %g is far from %s's usual %g.", options.lr, options.optimizer, default)


def _named_tokenizer(name: str | None) -> Tokenizer | None:
    """Open the vocabulary of --tokenizer, unless it names a kind to learn."""
    if not name or name in TOKENIZER_KINDS:
        return None
    tokenizer, _ = load_vocabulary(name)
    return tokenizer


def _check_vocabulary(tokenizer: Tokenizer | None, checkpoint: Checkpoint) -> None:
    if tokenizer and tokenizer.fingerprint != checkpoint.tokenizer.fingerprint:
        raise CheckpointError(
            f"--tokenizer names another vocabulary than the one that {checkpoint.path} was "
            "trained with, so ids and weights would disagree. Leave --tokenizer out."
        )
