"""Options as TOML: reading presets, and writing a run's options.toml."""

import json
import tomllib
from pathlib import Path
from typing import Any

from xlm.config.fields import did_you_mean
from xlm.config.train import TrainOptions
from xlm.errors import OptionError

_PACKAGE = Path(__file__).parent.parent
# Installed, the presets lie inside the package; in a checkout, beside it.
_FOLDER = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "options"
_LARGEST_FILE = 1 << 22


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def read_preset(name: str) -> dict[str, Any]:
    """The options that a shipped preset or a TOML file sets."""
    path = _FOLDER / f"{name}.toml" if name in preset_names() else Path(name).expanduser()
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE)
    except OSError as error:
        raise OptionError(
            f"--preset {name} is not one of {', '.join(preset_names())}, and cannot be read as a "
            f"file ({error.strerror}).{did_you_mean(name, preset_names())}"
        ) from None
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        table = tomllib.loads("\n".join(text.replace("\r\n", "\n").split("\r")))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise OptionError(f"preset {path} is not TOML in UTF-8: {error}.") from None
    try:
        values = TrainOptions.convert({key.replace("-", "_"): table[key] for key in table})
    except OptionError as error:
        raise OptionError(f"preset {path}: {error}") from None
    if not table:
        raise OptionError(f"preset {path} sets no option. Write one a line, as in layers = 6.")
    if "preset" in values:
        raise OptionError(f"preset {path} names another preset. Copy that one's options into it.")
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
