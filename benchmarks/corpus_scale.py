"""Peak memory and time per megabyte of preparing and checking ever larger corpora.

    python benchmarks/corpus_scale.py TEXT --sizes 50 500

Each corpus is made of TEXT's lines with their words shuffled, so that lines do not repeat.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_corpus(path: Path, lines: list[list[str]], megabytes: int, separator: bytes) -> None:
    rng = random.Random(0)
    size = 0
    with path.open("wb") as file:
        for words in itertools.cycle(lines):
            rng.shuffle(words)
            size += file.write(" ".join(words).encode() + separator)
            if size >= megabytes * 10**6:
                return


def measure(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Seconds, and peak resident megabytes, of an xlm command."""
    began = time.monotonic()
    with (folder / "log.txt").open("wb") as log:
        command = [sys.executable, "-m", "xlm", *arguments]
        child = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit((folder / "log.txt").read_text("utf-8"))
    return time.monotonic() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file, one sentence a line")
    parser.add_argument("--sizes", type=int, nargs="+", default=[50, 500], metavar="MB")
    parser.add_argument("--one-line", action="store_true", help="join all lines into one")
    options = parser.parse_args()
    text = options.text.read_text("utf-8")
    lines = [line.split() for line in text.split("\n") if line.split()]
    commands = {
        "train": "train --train corpus.txt --preset tiny --max-update 1 --cache-dir cache",
        "check": "check corpus.txt",
    }
    print("| Command | Corpus | Seconds | Seconds per MB | Peak memory |\n|---|---|---|---|---|")
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_corpus(folder / "corpus.txt", lines, size, b" " if options.one_line else b"\n")
            for name, command in commands.items():
                seconds, peak = measure(command.split(), folder)
                costs = f"{seconds:.0f} | {seconds / size:.2f} | {peak:.0f} MB"
                print(f"| `{name}` | {size} MB | {costs} |", flush=True)


if __name__ == "__main__":
    main()
