"""The mechanism behind options: how one is declared, converted and checked."""

import dataclasses
import functools
import inspect
import math
import numbers
import operator
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar, dataclass_transform

from xlm.errors import OptionError, did_you_mean

T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    help: str = ""
    metavar: str | None = None
    group: str = ""  # its heading in --help; by default, that of the option declared before it
    choices: tuple[str, ...] = ()
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None
    fixed: bool = False  # cannot change when a run resumes
    once: bool = False  # applies to one invocation: a resumed run does not inherit it
    inherited: bool = False  # --init takes it from its checkpoint, unless it is given
    derived: bool = False  # computed by the run, which keeps its saved value when it resumes
    several: bool = False  # the flag takes several values, and each makes its own `Options`
    numbered: bool = False  # its text may be a number, which a preset need not quote
    # Filled in from the dataclass field:
    name: str = ""
    default: Any = None
    kind: type = str
    many: bool = False

    def convert(self, value: Any) -> Any:
        """Return `value` in this option's type, or raise OptionError."""
        if value is None:
            return self.default
        if self.many:
            values = value if isinstance(value, list | tuple) else [value]
            return tuple(self._convert_one(each) for each in values)
        return self._convert_one(value)

    def _convert_one(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.numbered and type(value) is int:
            value = str(value)
        accepted, wanted = _TYPES[self.kind]
        if not isinstance(value, accepted) or isinstance(value, bool) != (self.kind is bool):
            raise self._error(wanted, value)
        value = self.kind(value)
        if self.choices and value not in self.choices:
            raise self._error("one of " + ", ".join(self.choices), value)
        if value == "":
            raise self._error("more than an empty string", value)
        if self.kind is float and not math.isfinite(value):
            raise self._error("a finite number", value)
        for words, bound, holds in self.bounds:
            if not holds(value, bound):
                raise self._error(words, value)
        return value

    @property
    def bounds(self) -> list[tuple[str, float, Callable[[Any, Any], bool]]]:
        every = (
            ("at least", self.least, operator.ge),
            ("above", self.above, operator.gt),
            ("at most", self.most, operator.le),
            ("below", self.below, operator.lt),
        )
        return [(f"{words} {n:g}", n, holds) for words, n, holds in every if n is not None]

    def _error(self, wanted: str, value: Any) -> OptionError:
        return OptionError(f"{flag(self.name)} must be {wanted}, not {value!r}.")


_TYPES: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


def option(default: T, help: str, metavar: str | None = None, **rules: Any) -> T:
    """Declare a flag, as a field of a task's `Options`: `rate: float = option(0.3, "…", most=1)`.

    `rules` are `choices`, the bounds `least`, `most`, `above` and `below`, and `fixed=True` for
    what cannot change when a run resumes.
    """
    return dataclasses.field(default=default, metadata={"option": Option(help, metavar, **rules)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _FrozenDataclass:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Options(_FrozenDataclass):
    """A set of options that converts and checks its values. Each subclass is a frozen dataclass."""

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            object.__setattr__(self, name, declared.convert(getattr(self, name)))

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        declared: dict[str, Option] = {}
        for part in reversed(cls.__mro__):
            group = "Task"
            for name, hint in inspect.get_annotations(part, eval_str=True).items():
                if name in declared:
                    raise OptionError(
                        f"{part.__qualname__} declares {flag(name)}, which is a flag already. "
                        "Choose another name, or set its default in the task's `defaults`."
                    )
                field = vars(part)["__dataclass_fields__"][name]
                kind = (typing.get_args(hint) or [hint])[0]
                if kind not in _TYPES or field.default is dataclasses.MISSING:
                    raise OptionError(
                        f"{part.__qualname__}.{name} needs a default, and one of the types bool, "
                        "int, float and str, perhaps as `int | None` or `tuple[int, ...]`."
                    )
                rules = field.metadata.get("option", Option())
                group, many = rules.group or group, getattr(hint, "__origin__", None) is tuple
                declared[name] = dataclasses.replace(
                    rules, name=name, group=group, default=field.default, kind=kind, many=many
                )
        return declared

    @classmethod
    def convert(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Check each of `values` alone, and drop those that are None."""
        declared = cls.declared()
        for name in values:
            if name not in declared:
                raise OptionError(f"unknown option {name!r}.{did_you_mean(name, declared)}")
        return {name: declared[name].convert(v) for name, v in values.items() if v is not None}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls.convert(values))

    def to_dict(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in dataclasses.asdict(self).items()
        }
