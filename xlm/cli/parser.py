"""Turning declared options into flags."""

import argparse
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from xlm.config.fields import Option, Options, flag
from xlm.errors import OptionError, did_you_mean

_METAVARS = {int: "N", float: "X", str: "TEXT"}


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30)  # most flags then share a line with their help


class Parser(argparse.ArgumentParser):
    argv: Sequence[str] = ()  # for `peek`: the flags on offer depend on --task

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a longer flag is added.
        super().__init__(allow_abbrev=False, formatter_class=_Formatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See `{self.prog} --help`.")

    def refuse(self, unknown: Sequence[str]) -> None:
        if not unknown:
            return
        word = unknown[0]
        hint = did_you_mean(word.partition("=")[0], self._option_string_actions)
        if not word.startswith("-"):
            hint = " A value needs its flag before it."
        elif not hint and self.peek("--re-training") and not self.peek("--task"):
            hint = " If it is a flag of your own task, repeat --task."
        full_help = "--help-all" if "--help-all" in self._option_string_actions else "--help"
        raise OptionError(f"unknown argument {word!r}.{hint} See `{self.prog} {full_help}`.")

    def peek(self, name: str) -> str:
        """Return a flag's value in `argv`, ahead of the full parse."""
        parser = Parser(add_help=False, prog=self.prog)
        parser.add_argument(name, dest="value", default="")
        return str(parser.parse_known_args(self.argv)[0].value)

    def add_options(
        self,
        options: type[Options],
        only: Collection[str] | None = None,
        shown: Collection[str] | None = None,
    ) -> None:
        """Add a flag for each option, or for those in `only`. --help lists those in `shown`.

        An omitted flag stays unset, for a preset or a checkpoint to fill.
        """
        groups: dict[str, Any] = {}
        for name, option in options.declared().items():
            if only is not None and name not in only:
                continue
            if option.group not in groups:
                groups[option.group] = self.add_argument_group(option.group)
            is_shown = shown is None or name in shown
            groups[option.group].add_argument(
                flag(name),
                default=argparse.SUPPRESS,
                help=help_text(option).replace("%", "%%") if is_shown else argparse.SUPPRESS,
                **_value_settings(option),
            )


class _Once(argparse.Action):
    """Rejects a repeated flag, where the second value would silently discard the first."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            raise OptionError(f"{flag} is given twice. Copy the options of one into the other.")
        setattr(namespace, self.dest, value)


def help_text(option: Option) -> str:
    default = option.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    if option.default_help:
        default = option.default_help.format(default)
    if default is None or default == ():
        return option.help
    return f"{option.help} (default: {default})"


def _value_settings(option: Option) -> dict[str, Any]:
    if option.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if option.name == "preset":
        return {"action": _Once, "metavar": option.metavar}
    if option.metavar:
        metavar = option.metavar
    elif option.choices:
        metavar = "{" + ",".join(option.choices) + "}"
    else:
        metavar = _METAVARS[option.kind]
    settings = {"type": option.kind, "metavar": metavar}
    if option.many or option.several:
        settings |= {"nargs": "+", "action": "extend"}
    return settings
