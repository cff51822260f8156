"""Options as TOML: reading presets, and writing a run's options.toml."""

import json
import tomllib
from pathlib import Path
from typing import Any

from xlm.config.fields import did_you_mean, flag
from xlm.config.train import TrainOptions
from xlm.errors import OptionError

_PACKAGE = Path(__file__).parent.parent
# Installed, the presets lie inside the package; in a checkout, beside it.
_FOLDER = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "options"
_FOLDERS = {"preset": _FOLDER, "template": _FOLDER / "templates"}
_LARGEST_FILE = 1 << 22


def shipped_names(kind: str = "preset") -> list[str]:
    return sorted(path.stem for path in _FOLDERS[kind].glob("*.toml"))


def read_toml(name: str, kind: str) -> dict[str, Any]:
    """A preset or a template: a shipped one, or a file."""
    shipped = shipped_names(kind)
    path = _FOLDERS[kind] / f"{name}.toml" if name in shipped else Path(name).expanduser()
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE)
    except OSError as error:
        raise OptionError(
            f"--{kind} {name} is not one of {', '.join(shipped)}, and cannot be read as a "
            f"file ({error.strerror}).{did_you_mean(name, shipped)}"
        ) from None
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads("\n".join(text.replace("\r\n", "\n").split("\r")))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise OptionError(f"{kind} {path} is not TOML in UTF-8: {error}.") from None


def read_preset(name: str) -> dict[str, Any]:
    """The options that a shipped preset or a TOML file sets."""
    values, stages = read_stages(name)
    if stages:
        raise OptionError(f"preset {name} has stages, which are runs of their own. Use xlm.train.")
    return values


def read_stages(name: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A preset's own options, and those of each [[stage]]."""
    if not (table := read_toml(name, "preset")):
        raise OptionError(f"preset {name} sets no option. Write one a line, as in layers = 6.")
    stages = table.pop("stage", [])
    if not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
        raise OptionError(f"preset {name}: write [[stage]] above the options of each stage.")
    numbered = enumerate(stages, start=1)
    stages = [_options_in(stage, f"stage {number} of {name}") for number, stage in numbered]
    if once := [n for stage in stages for n in stage if TrainOptions.declared()[n].once]:
        raise OptionError(f"preset {name}: {flag(once[0])} is for the whole run, not for a stage.")
    return _options_in(table, f"preset {name}"), stages


def _options_in(table: dict[str, Any], where: str) -> dict[str, Any]:
    try:
        values = TrainOptions.convert({key.replace("-", "_"): table[key] for key in table})
    except OptionError as error:
        raise OptionError(f"{where}: {error}") from None
    if "preset" in values:
        raise OptionError(f"{where} names another preset. Copy that one's options into it.")
    return values


def to_toml(options: TrainOptions) -> str:
    """Every setting of a run, in a form that `read_preset` takes back."""
    groups: dict[str, list[str]] = {}
    for name, value in options.to_dict().items():
        declared = options.declared()[name]
        if declared.once or name == "preset":
            continue
        key = name.replace("_", "-")
        # JSON's numbers, strings and lists are valid TOML.
        line = f"{key} = {json.dumps(value, ensure_ascii=False)}"
        groups.setdefault(declared.group, []).append(f"# {key}: unset" if value is None else line)
    return "\n".join("\n".join([f"# {group}", *lines, ""]) for group, lines in groups.items())
