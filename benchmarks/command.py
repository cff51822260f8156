"""What the benchmarks' commands share: their arguments, and the Markdown that they print."""

import argparse
import importlib.metadata
import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from xlm.config import flag


def parser_for(name: str, description: str | None, parts: Iterable[str]) -> argparse.ArgumentParser:
    """It takes the folder DATA, and --only to pick some of the `parts`."""
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=lambda name: Path(name).absolute(), metavar="DATA")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    return parser


def add_rounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rounds", type=int, default=3, help="timings of each contender, in turn (default: 3)"
    )


def require_data(parser: argparse.ArgumentParser, data: Path, names: Iterable[str]) -> None:
    missing = sorted({name for name in names if not (data / name).exists()})
    if missing:
        parser.error(f"{data} lacks {', '.join(missing)}")


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """Write keywords as the words of an xlm command."""
    words = []
    for name, value in flags.items():
        if value is True:
            words.append(flag(name))
        elif value is False:
            words.append(flag(f"no_{name}"))
        elif isinstance(value, list):
            words += [flag(name), *value]
        else:
            words += [flag(name), value]
    return [str(word) for word in words]


def describe_machine(*packages: str) -> str:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", *packages)]
    return (
        f"{_processor()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}; {', '.join(versions)}"
    )


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
        if match:
            return match[1]
    return platform.processor()


def spread(values: Sequence[float], style: str = ",.0f") -> str:
    """The median, with the range."""
    return f"{statistics.median(values):{style}} ({min(values):{style}}–{max(values):{style}})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The spread of the ratios within each round, in which the machine's speed drifts least."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)], ".2f")


def table(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
