"""Options in TOML files: reading a preset or a template, and writing a run's options.toml."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from xlm.config.fields import flag
from xlm.config.train import AUTO, TrainOptions, refuse_unnamed_code
from xlm.errors import DataError, OptionError, did_you_mean
from xlm.paths import user_path
from xlm.textfile import read_text
from xlm.upgrade import FORMAT, upgrade_preset

# Installed, the presets lie inside the package; in a checkout, beside it.
_PACKAGE = Path(__file__).parent.parent
_FOLDER = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "options"
_LARGEST_FILE = 1 << 22  # characters, so that a corpus named by mistake is not read whole
_FIRST_LINE = f"# The options of a run, in format {FORMAT}. Use them again with --preset FILE.\n"


@dataclass(frozen=True)
class Preset:
    options: dict[str, Any] = field(default_factory=dict)
    stages: list[dict[str, Any]] = field(default_factory=list)  # the options of each [[stage]]


def shipped_names(folder: str = "") -> list[str]:
    return sorted(path.stem for path in (_FOLDER / folder).glob("*.toml"))


def read_toml(name: str, kind: str = "preset", folder: str = "") -> dict[str, Any]:
    """Read a TOML file by its path, or by its name in `folder` of the shipped presets."""
    return _read(name, kind, folder)[1]


def _read(name: str, kind: str, folder: str) -> tuple[str, dict[str, Any]]:
    """Return the file's text, and its parsed content."""
    shipped = shipped_names(folder)
    path = _FOLDER / folder / f"{name}.toml" if name in shipped else user_path(name)
    if not path.is_file():
        choices = [AUTO, *shipped] if kind == "preset" else shipped
        raise OptionError(
            f"--{kind} {name} is not one of {', '.join(choices)}, and there is no such file."
            + did_you_mean(name, choices)
        )
    try:
        text = read_text(path, _LARGEST_FILE)
        return text, tomllib.loads(text)
    except DataError as error:
        raise OptionError(f"{kind} {path} is not TOML in UTF-8: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise OptionError(f"{kind} {path} is not TOML: {error}.") from None


def read_preset(name: str, kind: type[TrainOptions], task_is_named: bool = False) -> Preset:
    """Read and check a preset. It may have a custom task only if the user's --task names one."""
    if name == AUTO:
        return Preset()
    text, table = _read(name, "preset", "")
    if not table:
        raise OptionError(f"preset {name} sets no option. Write one a line, as in layers = 6.")
    stage_tables = table.pop("stage", [])
    if not isinstance(stage_tables, list) or not all(isinstance(t, dict) for t in stage_tables):
        raise OptionError(f"preset {name}: write [[stage]] above the options of each stage.")

    stages = []
    for number, stage_table in enumerate(stage_tables, start=1):
        where = f"stage {number} of {name}"
        stage = _checked(_by_option_name(stage_table), kind, where, task_is_named)
        for option_name in stage:
            if kind.declared()[option_name].once:
                raise OptionError(
                    f"preset {name}: {flag(option_name)} is for the whole run, not for a stage."
                )
        stages.append(stage)

    values = upgrade_preset(_by_option_name(table), is_current=text.startswith(_FIRST_LINE))
    return Preset(_checked(values, kind, f"preset {name}", task_is_named), stages)


def _by_option_name(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _checked(
    values: dict[str, Any], kind: type[TrainOptions], where: str, task_is_named: bool
) -> dict[str, Any]:
    if not task_is_named:
        refuse_unnamed_code(str(values.get("task", "")), where)
    if "preset" in values:
        raise OptionError(f"{where} names another preset. Copy that one's options into it.")
    try:
        return kind.convert(values)
    except OptionError as error:
        raise OptionError(f"{where}: {error}") from None


def to_toml(options: TrainOptions) -> str:
    """Return every option of a run, as TOML that `read_preset` can read back."""
    implied = options.implied_values()
    groups: dict[str, list[str]] = {}
    for name, declared in options.declared().items():
        if declared.once or name == "preset":
            continue
        key = name.replace("_", "-")
        value = getattr(options, name)
        if name in implied and value in (None, implied[name]):
            # As a comment, it follows the other options again when the file is a preset.
            line = f"# {key}: {implied[name]}, as the other options imply\n"
        elif value is None:
            line = f"# {key}: unset\n"
        else:
            line = tomli_w.dumps({key: value})
        groups.setdefault(declared.group, []).append(line)
    sections = [f"# {group}\n" + "".join(lines) for group, lines in groups.items()]
    return "\n".join([_FIRST_LINE, *sections])
