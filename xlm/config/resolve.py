"""Presets, and merging defaults, a preset, a checkpoint and the flags into a run's options."""

import functools
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from xlm import registry
from xlm.config.fields import flag
from xlm.config.train import (
    ADAPTER_RATES,
    BUDGETS,
    DEFAULT_EPOCHS,
    FINE_TUNING_RATES,
    TOKENIZER_KINDS,
    TrainOptions,
)
from xlm.errors import DataError, OptionError, did_you_mean, warn
from xlm.paths import user_path

if TYPE_CHECKING:
    from xlm.tasks.base import Task

Values = Mapping[str, Any]

_PACKAGE = Path(__file__).parent.parent
# Installed, the presets lie inside the package; in a checkout, beside it.
_FOLDER = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "options"
AUTO = "auto"  # the preset that `training/auto.py` computes
_LARGEST_FILE = 1 << 22
# The options that must match the --init checkpoint.
_SHAPE = ("architecture", "embed_dim", "hidden_dim", "layers", "heads", "tied_embed", "lang_embed")


def options_class(tasks: Iterable[type["Task"]] = ()) -> type[TrainOptions]:
    """Return one class with the core's options, every built-in task's, and those of `tasks`."""
    parts = [*registry.task_options(), *(part for task in tasks for part in task.option_classes())]
    # For the MRO, a class must precede its bases. The last base's fields come first.
    leaves = (a for a in reversed(parts) if not any(b is not a and issubclass(b, a) for b in parts))
    bases: tuple[type, ...] = tuple(dict.fromkeys(leaves)) or (TrainOptions,)
    return _combined(bases)


def options_for(task: str) -> type[TrainOptions]:
    """Return the options class for a value of --task. Only custom tasks are imported."""
    return options_class(registry.get_model(name) for name in task.split("+") if ":" in name)


@functools.cache
def _combined(parts: tuple[type, ...]) -> type[TrainOptions]:
    return type(
        "TrainOptions", parts, {"__reduce__": lambda self: (_unpickle, (parts, vars(self)))}
    )


def _unpickle(parts: tuple[type, ...], values: Values) -> TrainOptions:
    return _combined(parts)(**values)


@dataclass(frozen=True)
class UserOptions:
    """What the user asked for, before a checkpoint and the defaults fill in the rest."""

    kind: type[TrainOptions]
    flags: dict[str, Any]
    preset: dict[str, Any]
    stages: list[dict[str, Any]]  # the preset's [[stage]] tables

    @classmethod
    def read(cls, flags: Values) -> "UserOptions":
        task = None if flags.get("task") is None else registry.task_name(flags["task"])
        kind = options_for(task or "")
        flags = kind.convert({**flags, "task": task})
        if flags.get("preset", AUTO) == AUTO:
            return cls(kind, flags, {}, [])
        preset, stages = read_preset(flags["preset"], kind, names_task=bool(task))
        if preset.pop("preset", None) and "init" not in preset | flags:
            # It builds on auto, which gives way to flags, so its options count as flags.
            return cls(kind, laid_over(preset, flags) | {"preset": AUTO}, {}, [])
        return cls(kind, flags, preset, stages)

    @property
    def values(self) -> dict[str, Any]:
        return laid_over(self.preset, self.flags)


def shipped_names(folder: str = "") -> list[str]:
    return sorted(path.stem for path in (_FOLDER / folder).glob("*.toml"))


def read_toml(name: str, kind: str = "preset", folder: str = "") -> dict[str, Any]:
    """Read a TOML file by its path, or by its name in `folder` of the shipped presets."""
    shipped = shipped_names(folder)
    path = _FOLDER / folder / f"{name}.toml" if name in shipped else user_path(name)
    if not path.is_file():
        shipped = [AUTO] * (kind == "preset") + shipped
        raise OptionError(
            f"--{kind} {name} is not one of {', '.join(shipped)}, and there is no such file."
            + did_you_mean(name, shipped)
        )
    from xlm.textfile import read_text  # --help needs no reader

    try:
        return tomllib.loads(read_text(path, _LARGEST_FILE))
    except DataError as error:
        raise OptionError(f"{kind} {path} is not TOML in UTF-8: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise OptionError(f"{kind} {path} is not TOML: {error}.") from None


def read_preset(
    name: str, kind: type[TrainOptions], names_task: bool = False
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return a preset's options and each [[stage]]'s. `names_task`: the user gave --task."""

    def options_in(table: dict[str, Any], where: str) -> dict[str, Any]:
        if not names_task:
            refuse_unnamed_code(str(table.get("task", "")), where)
        try:
            values = kind.convert({key.replace("-", "_"): table[key] for key in table})
        except OptionError as error:
            raise OptionError(f"{where}: {error}") from None
        if values.get("preset", AUTO) != AUTO or ("preset" in values and stages):
            raise OptionError(f"{where} names another preset. Copy that one's options into it.")
        return values

    if not (table := read_toml(name)):
        raise OptionError(f"preset {name} sets no option. Write one a line, as in layers = 6.")
    stages = table.pop("stage", [])
    if not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
        raise OptionError(f"preset {name}: write [[stage]] above the options of each stage.")
    stages = [options_in(stage, f"stage {n} of {name}") for n, stage in enumerate(stages, start=1)]
    if once := [key for stage in stages for key in stage if kind.declared()[key].once]:
        raise OptionError(f"preset {name}: {flag(once[0])} is for the whole run, not for a stage.")
    return options_in(table, f"preset {name}"), stages


def to_toml(options: TrainOptions) -> str:
    """Return every option of a run as TOML that `read_preset` can read back."""
    groups: dict[str, str] = {}
    for name, declared in options.declared().items():
        if not declared.once and name != "preset":
            key, value = name.replace("_", "-"), getattr(options, name)
            line = f"# {key}: unset\n" if value is None else tomli_w.dumps({key: value})
            groups[declared.group] = groups.get(declared.group, "") + line
    return "\n".join(f"# {group}\n{lines}" for group, lines in groups.items())


def laid_over(lower: Values, upper: Values) -> dict[str, Any]:
    overridden = set()
    if "batch_size" in upper or "batch_tokens" in upper:
        overridden |= {"batch_size", "batch_tokens"}
    if _wants_words(upper) and not _wants_words(lower):
        overridden.add("vocab_size")  # a size meant for subwords
    return {**{name: value for name, value in lower.items() if name not in overridden}, **upper}


def for_new_run(
    user: UserOptions, init: TrainOptions | None = None, imported: bool = False
) -> TrainOptions:
    """Resolve a new run's options. `init` is the --init model's; `imported` if Hugging Face's."""
    values = user.values
    if not values.get("train") and "preset" not in values and init is None:
        values = UserOptions.read(user.flags | {"preset": "tiny"}).values
    task = values.get("task") or user.kind.implied_task(values) or _default_task(init, imported)
    values["task"], tasks = task, registry.task_classes(task).values()
    if init is None and {*task.split("+")} <= registry.AUTO_TASKS.keys():
        values.setdefault("preset", AUTO)
    elif values.get("preset") == AUTO:
        raise OptionError("--preset auto is for a new causal, masked or translation model.")
    for part in registry.task_options():
        if not any(issubclass(own, part) for each in tasks for own in each.option_classes()):
            part.refuse_unused(user.flags, values)
    defaults = {name: value for each in tasks for name, value in each.defaults.items()}
    if "batch_tokens" in values:
        defaults.pop("batch_size", None)
    values = defaults | values
    if init is not None:
        saved = {k: v for k, v in init.to_dict().items() if k in user.kind.declared()}
        if "layers" in user.flags or "init" in user.preset:  # a size's preset cuts no model
            saved["layers"] = min(init.layers, values.get("layers", init.layers))
        _refuse_changes(values, saved, _SHAPE, "with --init")
        values = {k: saved[k] for k in _SHAPE} | user.kind.inherited_from(saved, values) | values
        if init.preset == AUTO:  # its small vocabulary makes long rows
            values = {k: saved[k] for k in ("src_maxlen", "tgt_maxlen")} | values
        if init.adapter:  # without it, the run would start from the bare base
            values.setdefault("adapter", init.adapter)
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
    return user.kind.of(values)


def _default_task(init: TrainOptions | None, imported: bool) -> str:
    """Return the task when --task is not given. An imported BERT must not default to causal."""
    if init is None or ":" in init.task:
        return TrainOptions.task
    is_kept = any(task.kept_by_init for task in registry.task_classes(init.task).values())
    if imported or init.adapter or is_kept:
        return init.task
    if init.task != TrainOptions.task:
        warn(
            f"--init's model is {init.task}, but this run is causal. To keep it: --task {init.task}"
        )
    return TrainOptions.task


def for_resume(user: UserOptions, before: TrainOptions, spent: list[str]) -> TrainOptions:
    """Resolve a resumed run's options. A new budget lifts the used-up ones, named in `spent`."""
    declared, values = user.kind.declared(), user.values
    saved = {name: value for name, value in vars(before).items() if not declared[name].once}
    if user.flags.get("preset") == before.preset:
        # The same preset has been applied already, and flags may have overridden it then.
        # Only a user's own file can have been edited since.
        edited = [] if before.preset in shipped_names() else values
        values = {k: values[k] for k in edited if not declared[k].fixed} | user.flags
    values = {name: value for name, value in values.items() if not declared[name].derived}
    fixed = {name: value for name, value in saved.items() if declared[name].fixed}
    if f"valid/{values.get('best_metric')}" == before.best_metric:
        del values["best_metric"]
    fixed["tokenizer"] = before.tokenizer_name
    if not before.batch_size:
        fixed["batch_tokens"] = before.tokens_per_update
    if values.get("tokenizer", "bpe") not in TOKENIZER_KINDS:
        del fixed["tokenizer"]  # a file is compared by its content, once it is read
    _refuse_changes(values, fixed, tuple(fixed), "when a run resumes")
    if values.get("synthetic") and not before.synthetic:
        raise OptionError("--synthetic cannot be added to a run. Start a new one with --init.")
    if any(name in values for name in BUDGETS):
        saved = {name: value for name, value in saved.items() if name not in spent}
    return user.kind.of(saved | values)


def refuse_unnamed_code(task: str, origin: str) -> None:
    """Raise if a file names a custom task: only the user's --task may import a module."""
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
