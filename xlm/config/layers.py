"""How defaults, a preset, a checkpoint's settings and the user's flags make one set of options."""

from collections.abc import Mapping
from typing import Any

from xlm.config.fields import flag
from xlm.config.presets import read_preset, shipped_names
from xlm.config.train import (
    ADAPTER_RATES,
    BUDGETS,
    DEFAULT_EPOCHS,
    FINE_TUNING_RATES,
    TOKENIZER_KINDS,
    TrainOptions,
)
from xlm.errors import OptionError

Values = Mapping[str, Any]

# What --init takes from its checkpoint: first what cannot differ, then what may.
_SHAPE = ("architecture", "embed_dim", "hidden_dim", "layers", "heads", "tied_embed", "lang_embed")
_INHERITED: tuple[str, ...] = (
    "bptt_len",
    "lines",
    "dropout",
    "attention_dropout",
    "activation_dropout",
)
_INHERITED += ("table_rows", "table_layers", "table_cell_len")


def with_preset(flags: Values) -> dict[str, Any]:
    """The user's flags laid over the preset that they name."""
    if "preset" not in flags:
        return dict(flags)
    preset = read_preset(flags["preset"])
    if "task" not in flags:
        refuse_unnamed_code(preset.get("task", ""), f"preset {flags['preset']}")
    return laid_over(preset, flags)


def laid_over(lower: Values, upper: Values) -> dict[str, Any]:
    outdated = set()
    if "batch_size" in upper or "batch_tokens" in upper:
        outdated |= {"batch_size", "batch_tokens"}
    if _wants_words(upper) and not _wants_words(lower):
        outdated.add("vocab_size")  # a size meant for subwords
    return {**{name: value for name, value in lower.items() if name not in outdated}, **upper}


def for_new_run(
    flags: Values, init: Values | None = None, imported: bool = False, usual: Values | None = None
) -> TrainOptions:
    """`init` holds the options of the checkpoint that --init names, which may be `imported`.

    `usual` holds the tasks' own defaults.
    """
    values = with_preset(flags)
    if not values.get("train") and "preset" not in flags and init is None:
        values = with_preset({**flags, "preset": "tiny"})
    sets_batch = "batch_tokens" in values
    values = {
        k: v for k, v in (usual or {}).items() if k != "batch_size" or not sets_batch
    } | values
    if init is not None:
        _refuse_changes(values, init, _SHAPE, "with --init")
        values = {**{name: init[name] for name in _SHAPE + _INHERITED}, **values}
        if init["adapter"]:  # without it, the run would start from the bare base
            values.setdefault("adapter", init["adapter"])
        if init["template"] and "template" not in values and values["task"] == init["task"]:
            values |= {name: init[name] for name in ("template", "template_text")}
    if values.get("adapter") and not values.get("train_base"):
        values.setdefault("optimizer", "adamw")
        values.setdefault("lr", ADAPTER_RATES[values["optimizer"]])
    if imported:
        values = {"optimizer": "adamw", "mask_rate": 0.15, **values}
        values.setdefault("lr", FINE_TUNING_RATES[values["optimizer"]])
    if _wants_words(values):
        values.setdefault("vocab_size", 0)
    if not any(name in values for name in BUDGETS):
        values["max_epoch"] = DEFAULT_EPOCHS
    return TrainOptions.of(values)


def for_resume(flags: Values, saved: Values, spent: list[str]) -> TrainOptions:
    """`spent` names the budgets that the run has used up: a new budget lifts them."""
    declared = TrainOptions.declared()
    saved = TrainOptions.of({k: v for k, v in saved.items() if not declared[k].once}).to_dict()
    values = with_preset(flags)
    if flags.get("preset") == saved["preset"]:
        # The same preset has been applied already, and flags may have overridden it then.
        # Only a user's own file can have been edited since.
        edited = [] if saved["preset"] in shipped_names() else values
        values = {k: values[k] for k in edited if not declared[k].fixed} | dict(flags)
    in_effect = TrainOptions.of(saved)
    fixed = {name: getattr(in_effect, name) for name in declared if declared[name].fixed}
    fixed["tokenizer"] = in_effect.tokenizer_name
    if not in_effect.batch_size:
        fixed["batch_tokens"] = in_effect.tokens_per_update
    values.pop("template_text", None)  # the run's own has the tags of its data too
    if values.get("tokenizer", "bpe") not in TOKENIZER_KINDS:
        del fixed["tokenizer"]  # a file is compared by its content, once it is read
    _refuse_changes(values, fixed, tuple(fixed), "when a run resumes")
    if any(name in values for name in BUDGETS):
        saved = {name: value for name, value in saved.items() if name not in spent}
    return TrainOptions.of({**saved, **values})


def refuse_unnamed_code(task: str, origin: str) -> None:
    """A file may name a task's module, but only the user can have it imported."""
    if ":" in task:
        raise OptionError(
            f"{origin} names the task {task}, and code is never imported on a file's word. "
            f"If you trust that module, add --task {task}."
        )


def _wants_words(values: Values) -> bool:
    implied = "word" if values.get("min_freq") or values.get("embed_path") else None
    return bool(values.get("tokenizer", implied) == "word")


def _refuse_changes(values: Values, saved: Values, names: tuple[str, ...], when: str) -> None:
    changes = [
        f"{flag(name)} ({_shown(saved[name])} in the checkpoint, {_shown(values[name])} now)"
        for name in names
        if name in values and values[name] != saved[name]
    ]
    if changes:
        raise OptionError(
            f"{' and '.join(changes)} cannot change {when}. Leave that out, or start a new run."
        )


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        value = " ".join(value) or None
    return "unset" if value is None else str(value)
