"""Rewrite the tables of options.md from the flags themselves: python docs/make_options.py."""

import argparse
import re
from pathlib import Path

from xlm.align.options import AlignCommandOptions
from xlm.cli import build_parser
from xlm.config import EmbedOptions, EvaluateOptions, GenerateOptions, options_class
from xlm.mine.options import MineOptions
from xlm.serve.options import ServeOptions

PAGE = Path(__file__).with_name("options.md")

# The script owns what stands between these two marks. The rest of the page is written by hand.
SECTION = re.compile(r"<!-- flags of (\w+) -->.*?<!-- end -->", re.DOTALL)
# What a help text means as code: a quoted command, a flag, or a word with a token such as <mask>.
CODE = re.compile(r"`[^`]*`|--[a-z-]+|\w*<\w+>\w*")
# argparse's own names for the arguments that are in no group.
TITLES = {"options": "Flags", "positional arguments": "Argument"}
# A parser does not know the bounds of its numbers, so they are taken from these declarations.
OPTIONS = {
    "train": options_class(),
    "generate": GenerateOptions,
    "evaluate": EvaluateOptions,
    "compare": EvaluateOptions,
    "embed": EmbedOptions,
    "score": GenerateOptions,
    "align": AlignCommandOptions,
    "mine": MineOptions,
    "serve": ServeOptions,
}


def current_page() -> str:
    """Return options.md as it should be."""
    parsers = command_parsers()

    def section(match: re.Match[str]) -> str:
        command = match[1]
        parts = [f"<!-- flags of {command} -->", *tables(command, parsers[command]), "<!-- end -->"]
        return "\n\n".join(parts)

    return SECTION.sub(section, PAGE.read_text("utf-8"))


def command_parsers() -> dict[str, argparse.ArgumentParser]:
    # argparse has no public way to list a parser's arguments, here or in `tables`.
    for action in build_parser()._actions:
        if isinstance(action, argparse._SubParsersAction):
            return action.choices
    raise LookupError("xlm's parser has no commands")


def tables(command: str, parser: argparse.ArgumentParser) -> list[str]:
    """Return a Markdown table for each group of a command's flags."""
    rendered = []
    for group in parser._action_groups:
        rows = []
        for action in group._group_actions:
            if action.dest != "help":
                rows.append(f"| `{usage(action)}` | {meaning(command, action)} |")
        if rows:
            title = TITLES.get(group.title, group.title)
            rendered.append("\n".join([f"| {title} | |", "|---|---|", *rows]))
    return rendered


def usage(action: argparse.Action) -> str:
    """Return a flag with its value, as in `--train DATA…`."""
    words = list(action.option_strings[:1])  # not the --no- form
    if action.nargs != 0:
        words.append(value_name(action))
    text = " ".join(words)
    if action.nargs == "+":
        text += "…"
    return text.replace("|", r"\|")  # a bare one would end the table's cell


def value_name(action: argparse.Action) -> str:
    if action.metavar:
        return action.metavar
    if action.choices:
        return "{" + ",".join(action.choices) + "}"
    return action.dest.upper()


def meaning(command: str, action: argparse.Action) -> str:
    """Return a flag's help text as Markdown, with the bounds of its number."""
    text = action.help % vars(action)  # as argparse fills in %(default)s and %%
    text = CODE.sub(lambda match: f"`{match[0].strip('`')}`", text)
    declared = OPTIONS[command].declared() if command in OPTIONS else {}
    if action.dest in declared and declared[action.dest].bounds:
        bounds = [bound.description for bound in declared[action.dest].bounds]
        text += f" [{', '.join(bounds)}]"
    return text


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
