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
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

from xlm.errors import OptionError, did_you_mean

T = TypeVar("T")

# For each type of option: the values that it accepts, and its name in an error message.
_TYPES: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


class Bound(NamedTuple):
    description: str  # such as "at least 1"
    limit: float
    holds: Callable[[Any, Any], bool]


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
    default_help: str | None = None  # describes a default that depends on the task or the data
    # Filled in from the dataclass field:
    name: str = ""
    default: Any = None
    kind: type = str
    many: bool = False  # its value is a tuple

    def convert(self, value: Any) -> Any:
        """Return `value` in this option's type, or raise OptionError."""
        if value is None:
            return self.default
        if not self.many:
            return self._convert_one(value)
        if not isinstance(value, list | tuple):
            value = [value]
        return tuple(self._convert_one(item) for item in value)

    def _convert_one(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.numbered and type(value) is int:
            value = str(value)
        accepted, type_name = _TYPES[self.kind]
        # To Python, True is also a number.
        is_bool_as_number = isinstance(value, bool) and self.kind is not bool
        if not isinstance(value, accepted) or is_bool_as_number:
            raise self._error(type_name, value)
        value = self.kind(value)
        if self.choices and value not in self.choices:
            raise self._error("one of " + ", ".join(self.choices), value)
        if value == "":
            raise self._error("more than an empty string", value)
        if self.kind is float and not math.isfinite(value):
            raise self._error("a finite number", value)
        for bound in self.bounds:
            if not bound.holds(value, bound.limit):
                raise self._error(bound.description, value)
        return value

    @property
    def bounds(self) -> list[Bound]:
        bounds = []
        for words, limit, holds in (
            ("at least", self.least, operator.ge),
            ("above", self.above, operator.gt),
            ("at most", self.most, operator.le),
            ("below", self.below, operator.lt),
        ):
            if limit is not None:
                bounds.append(Bound(f"{words} {limit:g}", limit, holds))
        return bounds

    def _error(self, wanted: str, value: Any) -> OptionError:
        return OptionError(f"{flag(self.name)} must be {wanted}, not {value!r}.")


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
            # A frozen dataclass refuses plain assignment, even here.
            object.__setattr__(self, name, declared.convert(getattr(self, name)))

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        """Return every option by name, those of the base classes first."""
        declared: dict[str, Option] = {}
        for owner in reversed(cls.__mro__):
            group = "Task"
            for name, annotation in inspect.get_annotations(owner, eval_str=True).items():
                if name in declared:
                    raise OptionError(
                        f"{owner.__qualname__} declares {flag(name)}, which is a flag already. "
                        "Choose another name, or set its default in the task's `defaults`."
                    )
                declared[name] = _read_declaration(owner, name, annotation, group)
                group = declared[name].group
        return declared

    @classmethod
    def convert(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Check each of `values` alone, and drop those that are None."""
        declared = cls.declared()
        converted = {}
        for name, value in values.items():
            if name not in declared:
                raise OptionError(f"unknown option {name!r}.{did_you_mean(name, declared)}")
            if value is not None:
                converted[name] = declared[name].convert(value)
        return converted

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls.convert(values))

    def to_dict(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        for name, value in values.items():
            if isinstance(value, tuple):
                values[name] = list(value)
        return values


def _read_declaration(owner: type, name: str, annotation: Any, group_before: str) -> Option:
    field = vars(owner)["__dataclass_fields__"][name]
    # The first argument of `int | None` or `tuple[int, ...]` is the type of one value.
    arguments = typing.get_args(annotation)
    kind = arguments[0] if arguments else annotation
    if kind not in _TYPES or field.default is dataclasses.MISSING:
        raise OptionError(
            f"{owner.__qualname__}.{name} needs a default, and one of the types bool, "
            "int, float and str, perhaps as `int | None` or `tuple[int, ...]`."
        )
    rules: Option = field.metadata.get("option", Option())
    return dataclasses.replace(
        rules,
        name=name,
        group=rules.group or group_before,
        default=field.default,
        kind=kind,
        many=typing.get_origin(annotation) is tuple,
    )
