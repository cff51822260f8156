"""The mechanism behind options: how one is declared, converted and checked."""

import dataclasses
import difflib
import functools
import math
import numbers
import operator
import os
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from xlm.errors import OptionError

T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    help: str
    group: str
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None
    fixed: bool = False  # cannot change when a run resumes
    once: bool = False  # belongs to one invocation: a resumed run does not inherit it
    several: bool = False  # the flag takes several values, each for options of its own
    # Filled in from the dataclass field:
    name: str = ""
    default: Any = None
    kind: type = str
    many: bool = False

    def convert(self, value: Any) -> Any:
        """Return `value` in this option's type, or say what is wrong with it."""
        if value is None:
            return self.default
        if self.many:
            values = value if isinstance(value, list | tuple) else [value]
            return tuple(self._convert_one(each) for each in values)
        return self._convert_one(value)

    def _convert_one(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        accepted, wanted = _KINDS[self.kind]
        if not isinstance(value, accepted) or isinstance(value, bool) != (self.kind is bool):
            raise self._refusal(wanted, value)
        value = self.kind(value)
        if self.choices and value not in self.choices:
            raise self._refusal("one of " + ", ".join(self.choices), value)
        if value == "":
            raise self._refusal("more than an empty string", value)
        if self.kind is float and not math.isfinite(value):
            raise self._refusal("a finite number", value)
        for words, bound, holds in (
            ("at least", self.least, operator.ge),
            ("above", self.above, operator.gt),
            ("at most", self.most, operator.le),
            ("below", self.below, operator.lt),
        ):
            if bound is not None and not holds(value, bound):
                raise self._refusal(f"{words} {bound}", value)
        return value

    def _refusal(self, wanted: str, value: Any) -> OptionError:
        return OptionError(f"{flag(self.name)} must be {wanted}, not {value!r}.")


_KINDS: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


def option(default: T, group: str, help: str, metavar: str | None = None, **rules: Any) -> T:
    """Declare a dataclass field as an option; `rules` are further fields of `Option`."""
    return dataclasses.field(
        default=default, metadata={"option": Option(help, group, metavar, **rules)}
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


@dataclass(frozen=True, kw_only=True)
class Options:
    """A frozen set of options that converts and checks its values when it is made."""

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            object.__setattr__(self, name, declared.convert(getattr(self, name)))

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        hints = typing.get_type_hints(cls)
        return {
            field.name: dataclasses.replace(
                field.metadata["option"],
                name=field.name,
                default=field.default,
                kind=(typing.get_args(hints[field.name]) or [hints[field.name]])[0],
                many=typing.get_origin(hints[field.name]) is tuple,
            )
            for field in dataclasses.fields(cls)
        }

    @classmethod
    def convert(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Check each of `values` alone, and drop those that are None."""
        declared = cls.declared()
        for name in values:
            if name not in declared:
                raise OptionError(f"unknown option {name!r}.{did_you_mean(name, declared)}")
        return {
            name: declared[name].convert(value)
            for name, value in values.items()
            if value is not None
        }

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls.convert(values))

    def to_dict(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in dataclasses.asdict(self).items()
        }
