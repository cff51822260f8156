"""What the benchmarks' commands share: their arguments, and the Markdown that they print."""

import argparse
import importlib.metadata
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch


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
    if missing := sorted({name for name in names if not (data / name).exists()}):
        parser.error(f"{data} lacks {', '.join(missing)}")


def describe_machine(*packages: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return (
        f"{named[1] if named else platform.processor()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}; "
        + ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", *packages))
    )


def spread(values: Sequence[float], style: str = ",.0f") -> str:
    """The median, with the range."""
    return f"{statistics.median(values):{style}} ({min(values):{style}}–{max(values):{style}})"


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
