"""Importing what only an extra installs."""

import importlib
from types import ModuleType

from xlm.errors import OptionError


def require(module: str, purpose: str, extra: str = "hub") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OptionError(
            f"{purpose} needs the package {module.partition('.')[0]}, from the `{extra}` extra. "
            f"In xlm's folder, run: pip install '.[{extra}]'"
        ) from error
