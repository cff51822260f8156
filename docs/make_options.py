"""Rewrite the tables of options.md from the flags themselves: python docs/make_options.py."""

import argparse
import re
from pathlib import Path

from xlm.align.options import AlignCommandOptions
from xlm.cli import build_parser
from xlm.config import EmbedOptions, EvaluateOptions, GenerateOptions, TrainOptions
from xlm.mine.options import MineOptions
from xlm.registry import task_options

PAGE = Path(__file__).with_name("options.md")
OPTIONS = {
    "train": [TrainOptions, *task_options()],
    "generate": [GenerateOptions],
    "evaluate": [EvaluateOptions],
    "embed": [EmbedOptions],
    "score": [GenerateOptions],
    "align": [AlignCommandOptions],
    "mine": [MineOptions],
}


def tables(command: str) -> str:
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    bounds = {
        name: ", ".join(words for words, _, _ in option.bounds)
        for kind in OPTIONS.get(command, [])
        for name, option in kind.declared().items()
    }
    lines = []
    for group in commands.choices[command]._action_groups:
        actions = [action for action in group._group_actions if action.dest != "help"]
        if actions:
            title = {"options": "Flags", "positional arguments": "Argument"}.get(group.title)
            lines += ["", f"| {title or group.title} | |", "|---|---|"]
            lines += [row(action, bounds.get(action.dest, "")) for action in actions]
    return "\n".join(lines)


def row(action: argparse.Action, bounds: str) -> str:
    choices = action.choices and "{" + ",".join(action.choices) + "}"
    value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
    usage = " ".join([*action.option_strings[:1], value + "…" * (action.nargs == "+")]).strip()
    meaning = re.sub(r"--[a-z-]+|<\w+>", r"`\g<0>`", action.help % vars(action))
    meaning += f" [{bounds}]" if bounds else ""
    return "| `{}` | {} |".format(usage.replace("|", r"\|"), meaning)


def current_page() -> str:
    return re.sub(
        r"<!-- flags of (\w+) -->.*?<!-- end -->",
        lambda match: f"<!-- flags of {match[1]} -->\n{tables(match[1])}\n\n<!-- end -->",
        PAGE.read_text("utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
