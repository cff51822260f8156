"""Reading the manual: its pages, their code blocks and their commands."""

import re
import shlex
from dataclasses import dataclass

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LOOP = re.compile(r"^for (\w+) in ([^;]+); do\n(.*?)^done\n", re.DOTALL | re.MULTILINE)
SAVE_IT_AS = re.compile(r"Save it as `([\w.]+)`:\s*$")


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file_name: str | None  # if the sentence before it says "Save it as `NAME`:"


def blocks_of(page):
    text = page.read_text("utf-8")
    blocks = []
    for match in FENCED.finditer(text):
        request = SAVE_IT_AS.search(text, 0, match.start())
        blocks.append(Block(match[1], match[2], request[1] if request else None))
    return blocks


def prose_of(page):
    return FENCED.sub("", page.read_text("utf-8"))


def commands_in(block):
    """Return the command lines of a `sh` block, or those after a `console` block's prompts."""
    lines = LOOP.sub(unrolled, block.text.replace("\\\n", " ")).splitlines()
    if block.language == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    if block.language == "sh":
        return [line for line in lines if words_of(line)]
    return []


def unrolled(loop):
    name, values, body = loop.groups()
    return "".join(body.replace(f"${name}", value) for value in values.split())


def words_of(command):
    return shlex.split(command, comments=True)


def xlm_arguments(words):
    """Return what a command line passes to `xlm`, or None if it runs another program."""
    for index, word in enumerate(words):
        rest = words[index + 1 :]
        if word == "xlm" and (index == 0 or words[index - 1] == "-m"):
            return rest
        if word in ("train.py", "generate.py"):
            return [word.removesuffix(".py"), *rest]
    return None
