"""A run's options, from all that has a say in them. A later line here overrides an earlier one:

1. the defaults in `config/train.py`;
2. what is fitted to the data, by `auto.py` and by each task's `defaults_for`;
3. what the --init model passes on;
4. each task's `defaults`, and its `tuning_defaults` or `adapter_defaults`;
5. the preset;
6. the flags.

So a flag changes only itself, and the few options in `_implied` that follow from it. Lengths
that were fitted to long rows also override lines 3 and 4: see `_fitted_lengths`.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from xlm import registry
from xlm.checkpoint import Checkpoint
from xlm.config import TrainOptions, flag
from xlm.config.presets import read_preset, shipped_names
from xlm.config.train import (
    ADAPTER_RATES,
    AUTO,
    BUDGETS,
    DEFAULT_BATCH_TOKENS,
    DEFAULT_EPOCHS,
    FINE_TUNING_RATES,
    TOKENIZER_KINDS,
    default_rate,
    refuse_unnamed_code,
    score_name,
)
from xlm.errors import OptionError
from xlm.nn.transformer import ARCHITECTURES
from xlm.tasks.base import option_classes
from xlm.tasks.lengths import room_in
from xlm.tasks.lookup import options_for, task_classes, task_name
from xlm.tasks.model_config import MIN_POSITIONS, MOST_CONTROLS
from xlm.text.splitters import is_tag

Values = Mapping[str, Any]

_SAMPLE_PRESET = "tiny"  # the built-in sample is for a quick look
# The options that must match the --init checkpoint.
_SHAPE = ("architecture", "embed_dim", "hidden_dim", "layers", "heads", "tied_embed", "lang_embed")
# These follow --expected-passes.
_PACED = ("dropout", "subword_dropout", "substitution_share", "rdrop_weight")
_PUBLISHED_MASK_RATE = 0.15  # BERT's, which most published models were trained with


@dataclass(frozen=True)
class UserOptions:
    """What the user asked for, before the data, a checkpoint and the defaults fill in the rest."""

    kind: type[TrainOptions]  # the options class, which knows the flags of any custom task
    flags: dict[str, Any]
    preset: dict[str, Any] = field(default_factory=dict)
    stages: list[dict[str, Any]] = field(default_factory=list)  # the preset's [[stage]] tables

    @classmethod
    def read(cls, flags: Values) -> "UserOptions":
        flags = dict(flags)
        if flags.get("task") is not None:
            flags["task"] = task_name(flags["task"])
        kind = options_for(flags.get("task") or "")
        flags = kind.convert(flags)
        preset = read_preset(flags.get("preset", AUTO), kind, task_is_named="task" in flags)
        return cls(kind, flags, preset.options, preset.stages)

    @property
    def values(self) -> dict[str, Any]:
        return laid_over(self.preset, self.flags)

    @property
    def has_shipped_preset(self) -> bool:
        return self.flags.get("preset") in shipped_names()

    @property
    def chosen(self) -> set[str]:
        """The options that the user has typed, or has set in a file of their own."""
        names = set(self.flags)
        if not self.has_shipped_preset:
            for name, value in self.preset.items():
                if value != getattr(self.kind, name):  # a run's options.toml lists the defaults too
                    names.add(name)
        return names

    def with_flags(self, flags: Values) -> "UserOptions":
        return dataclasses.replace(self, flags={**self.flags, **flags})

    def with_sample_sizes(self) -> "UserOptions":
        """Give a new model on the built-in sample the sizes that nothing else sets."""
        values = self.values
        if values.get("train") or "init" in values or values.get("preset") == AUTO:
            return self
        sizes = read_preset(_SAMPLE_PRESET, self.kind).options
        return dataclasses.replace(
            self,
            flags={"preset": _SAMPLE_PRESET} | self.flags,
            preset=laid_over(sizes, self.preset),
        )


@dataclass(frozen=True)
class InitModel:
    """What the options of a new run need to know about its --init model."""

    options: TrainOptions
    imported: bool  # whether its weights stem from a Hugging Face model
    positions: int = 0  # how many learned positions it has; 0 with rotary ones
    context: int = 0  # those positions, or else the longest sequence of its pretraining elsewhere
    translates: bool = False
    has_subwords: bool = True  # a sentencepiece vocabulary of xlm's own

    @classmethod
    def of(cls, checkpoint: Checkpoint, kind: type[TrainOptions]) -> "InitModel":
        return cls(
            options=checkpoint.options_as(kind),
            imported=bool(checkpoint.imported),
            positions=checkpoint.config.positions,
            context=checkpoint.config.positions or checkpoint.config.context,
            translates=any(is_tag(token) for token in checkpoint.tokenizer.controls),
            has_subwords=checkpoint.tokenizer.splitter.kind == "sentencepiece",
        )


def laid_over(lower: Values, upper: Values) -> dict[str, Any]:
    """Merge two layers of options, without those of `lower` that `upper` makes meaningless."""
    merged = dict(lower)
    if "batch_size" in upper or "batch_tokens" in upper:
        merged.pop("batch_size", None)
        merged.pop("batch_tokens", None)
    if _wants_words(upper) and not _wants_words(lower):
        merged.pop("vocab_size", None)  # it was meant for subwords
    if "paced" in merged:  # A rate that is given is used as it is.
        merged["paced"] = tuple(name for name in merged["paced"] if name not in upper)
    merged.update(upper)
    return merged


# A new run


def resolve(user: UserOptions, init: InitModel | None, fitted: Values) -> TrainOptions:
    """Return a new run's options. `fitted` holds the defaults that were chosen for its data."""
    stated = stated_values(user, init)
    if any(name in stated for name in BUDGETS):
        fitted = {name: value for name, value in fitted.items() if name not in BUDGETS}
    paced = tuple(name for name in _PACED if fitted.get(name) and "expected_passes" in fitted)
    values = laid_over({**fitted, "paced": paced}, stated)
    values |= _fitted_lengths(user, fitted)
    values = _implied(values, init) | values
    if "src_maxlen" in fitted and "target_position" in fitted and "target_position" not in stated:
        # A target begins twice as far on as the longest source ends, so the two never overlap.
        longest = max(values["src_maxlen"], values["tgt_maxlen"])
        values["target_position"] = max(values["target_position"], 2 * longest)
    if "best_metric" in values:
        values["best_metric"] = score_name(values["best_metric"])
    return user.kind.of(values)


def _fitted_lengths(user: UserOptions, fitted: Values) -> dict[str, Any]:
    """Return the lengths that follow the data, even if the --init model has others."""
    stated = set(user.values)
    if user.has_shipped_preset and "bptt_len" not in user.flags:
        stated.discard("bptt_len")  # A size preset's length is for running text, and not for rows.
    lengths = {}
    for name in ("bptt_len", "src_maxlen", "tgt_maxlen"):
        if name in fitted and name not in stated:
            lengths[name] = fitted[name]
    return lengths


def draft_options(user: UserOptions, init: InitModel | None) -> TrainOptions:
    """Return the options before anything is fitted. They are enough to find and read the data."""
    stated = stated_values(user, init)
    if "heads" in stated:
        # Whether the heads divide a fitted width is not known yet, so assume one that they do.
        return resolve(user, init, fitted={"embed_dim": 32 * stated["heads"]})
    return resolve(user, init, fitted={})


def stated_values(user: UserOptions, init: InitModel | None) -> dict[str, Any]:
    """Return the options that do not depend on the data: lines 3 to 6 above."""
    # An options.toml has empty lists for what it leaves open, such as the labels.
    chosen = {name: value for name, value in user.values.items() if value != ()}
    chosen["task"] = _task_of(user, init)
    tasks = list(task_classes(chosen["task"]).values())
    _refuse_flags_of_other_tasks(user, chosen)
    if init and init.translates and not _is_meant_for_init("target_position", user):
        chosen.pop("target_position", None)  # elsewhere, it would lose what it has learnt
    if init and chosen.get("tokenizer") == init.options.tokenizer_name:
        del chosen["tokenizer"]  # it only repeats what the model has

    inherited = _from_init(user, init, chosen) if init else {}
    values = inherited
    for task in tasks:
        values = laid_over(values, task.defaults)
    if init:
        values |= {name: inherited[name] for name in _SHAPE}  # no default can change it
        is_plain_tuning = not init.imported and not (values | chosen).get("adapter")
        if len(tasks) == 1 and is_plain_tuning and chosen.get("optimizer", "muon") == "muon":
            tuning_defaults = dict(tasks[0].tuning_defaults)
            if not init.has_subwords:
                tuning_defaults.pop("subword_dropout", None)
            values = laid_over(values, tuning_defaults)
        if len(tasks) == 1 and _freezes_base(values | chosen):
            values = laid_over(values, tasks[0].adapter_defaults)
    return laid_over(values, chosen)


def _task_of(user: UserOptions, init: InitModel | None) -> str:
    task: str | None = user.values.get("task") or user.kind.implied_task(user.values)
    if task:
        return task
    if init:
        refuse_unnamed_code(init.options.task, "the --init model")
        return init.options.task
    return TrainOptions.task


def _refuse_flags_of_other_tasks(user: UserOptions, values: Values) -> None:
    used_classes: list[type[TrainOptions]] = []
    for task in task_classes(values["task"]).values():
        used_classes += option_classes(task)
    for options_class in registry.task_options():
        if not any(issubclass(used, options_class) for used in used_classes):
            options_class.refuse_unused(user.flags, values)


def _is_meant_for_init(name: str, user: UserOptions) -> bool:
    """A preset that names no model describes a new one, and must not damage a trained one."""
    return name in user.flags or "init" in user.preset


def _from_init(user: UserOptions, init: InitModel, chosen: Values) -> dict[str, Any]:
    """Return the model's shape, and the options that it passes on."""
    saved = init.options.to_dict()
    if "layers" in chosen and _is_meant_for_init("layers", user):  # it keeps the lowest ones
        saved["layers"] = min(saved["layers"], chosen["layers"])
    _refuse_changes(chosen, saved, _SHAPE, "with --init")

    values = {name: saved[name] for name in _SHAPE}
    values |= user.kind.inherited_from(saved, chosen)
    for name in ("src_maxlen", "tgt_maxlen"):
        if saved[name] > getattr(TrainOptions, name):  # its data needed the room
            values[name] = saved[name]
    if init.options.adapter:  # without it, the run would start from the bare base
        values["adapter"] = init.options.adapter
    # A model that has yet to learn translating can still learn it on the diagonal. One that has
    # learnt, is frozen or comes from elsewhere expects a target right after its source.
    is_frozen = _freezes_base(values | dict(chosen))
    if not (saved["target_position"] or init.translates or init.imported or is_frozen):
        del values["target_position"]
    return values


def _implied(values: Values, init: InitModel | None) -> dict[str, Any]:
    """Return the defaults that follow from other options."""
    implied: dict[str, Any] = {"preset": AUTO}
    width = values.get("embed_dim", TrainOptions.embed_dim)
    implied["hidden_dim"] = 4 * width
    implied["heads"] = _heads_for(width)
    if "batch_size" not in values:
        implied["batch_tokens"] = DEFAULT_BATCH_TOKENS
    if not any(name in values for name in BUDGETS):
        implied["max_epoch"] = DEFAULT_EPOCHS
    if _wants_words(values):
        implied["vocab_size"] = 0
    if values.get("patience") or values.get("schedule") == "plateau":  # both count validations
        implied["valid_share"] = 1.0

    positions = _learned_positions(values, init)
    if positions:  # both sides of a pair must fit in them
        longest = max(1, min(TrainOptions.src_maxlen, (positions - MOST_CONTROLS) // 2))
        implied["src_maxlen"] = longest
        implied["tgt_maxlen"] = longest
    if values.get("template"):
        implied["record_len"] = room_in(init.context if init else positions)

    is_imported = init is not None and init.imported
    if is_imported:
        implied["mask_rate"] = _PUBLISHED_MASK_RATE
    if is_imported or _freezes_base(values):
        rates = ADAPTER_RATES if _freezes_base(values) else FINE_TUNING_RATES
        implied["optimizer"] = "adamw"
        implied["lr"] = rates[values.get("optimizer", "adamw")]
    elif init:  # options.toml could not tell which of these rates an unset one means
        implied["lr"] = default_rate(values.get("optimizer", TrainOptions.optimizer), width)
    return implied


def _heads_for(width: int) -> int:
    """Return the number of heads that are 32 wide, or 64 wide in a model wider than 256."""
    heads = max(1, width // (32 if width <= 256 else 64))
    while heads > 1 and width % (2 * heads):  # an unusual width takes fewer and wider heads
        heads -= 1
    return heads


def _learned_positions(values: Values, init: InitModel | None) -> int:
    if init:
        return init.positions
    architecture = ARCHITECTURES[values.get("architecture", TrainOptions.architecture)]
    return MIN_POSITIONS if architecture.positions == "learned" else 0


def _freezes_base(values: Values) -> bool:
    return bool(values.get("adapter")) and not values.get("train_base")


def _wants_words(values: Values) -> bool:
    if "tokenizer" in values:
        return bool(values["tokenizer"] == "word")
    return bool(values.get("min_freq") or values.get("embed_path"))


# A resumed run


def resolve_resumed(user: UserOptions, saved: TrainOptions, spent: list[str]) -> TrainOptions:
    """Return a resumed run's options. A new budget lifts the used-up ones, named in `spent`."""
    declared = user.kind.declared()
    changes = _requested_changes(user, saved)
    values = {name: value for name, value in vars(saved).items() if not declared[name].once}

    # What cannot change, in the form in which the user would repeat it.
    fixed = {name: value for name, value in values.items() if declared[name].fixed}
    fixed["tokenizer"] = saved.tokenizer_name
    if changes.get("tokenizer", "bpe") not in TOKENIZER_KINDS:
        del fixed["tokenizer"]  # a file is compared by its content, once it is read
    if score_name(changes.get("best_metric", "")) == saved.best_score_name:
        del changes["best_metric"]
    _refuse_changes(changes, fixed, fixed, "when a run resumes")
    if changes.get("synthetic") and not saved.synthetic:
        raise OptionError("--synthetic cannot be added to a run. Start a new one with --init.")

    if any(name in changes for name in BUDGETS):
        for name in spent:
            del values[name]
    changed = [name for name, value in changes.items() if value != values.get(name)]
    values["paced"] = tuple(name for name in saved.paced if name not in changed)
    return user.kind.of(values | changes)


def _requested_changes(user: UserOptions, saved: TrainOptions) -> dict[str, Any]:
    declared = user.kind.declared()
    requested = user.values
    if user.flags.get("preset") == saved.preset:
        # The same preset has been applied already, and flags may have overridden it then.
        # Only a user's own file can have been edited since.
        if saved.preset in shipped_names():
            requested = {}
        editable = {name: value for name, value in requested.items() if not declared[name].fixed}
        requested = editable | user.flags
    return {name: value for name, value in requested.items() if not declared[name].derived}


def _refuse_changes(values: Values, saved: Values, names: Iterable[str], when: str) -> None:
    changes = []
    for name in names:
        if name in values and values[name] != saved[name]:
            before = _shown(saved[name])
            changes.append(f"{flag(name)} ({before} in the checkpoint, {_shown(values[name])} now)")
    if changes:
        raise OptionError(
            f"{' and '.join(changes)} cannot change {when}. Leave that out, or start a new run."
        )


def _shown(value: Any) -> str:
    if value is None or value == ():
        return "unset"
    if isinstance(value, tuple):
        return " ".join(str(item) for item in value)
    return str(value)
