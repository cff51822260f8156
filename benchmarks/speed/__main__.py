"""Measure xlm beside transformers, CTranslate2 and sentencepiece, and print Markdown tables.

    pip install -e '.[bench]'
    python -m benchmarks.speed DATA

DATA holds multi30k/{train,val}.{en,de} and wikitext-2/{train,valid}.txt.
"""

import argparse
import importlib.metadata
import platform
import re
import tempfile
from pathlib import Path

import torch

from benchmarks.speed import decoding, preparing, quality, training
from benchmarks.speed.bench import CORPORA, TASKS, Bench

MEASURES = {
    "throughput": training.throughput,
    "memory": training.memory,
    "padding": training.padding,
    "decoding": decoding.decoding,
    "preparing": preparing.preparing,
    "quality": quality.time_to_quality,
}


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    packages = ("torch", "transformers", "ctranslate2", "sentencepiece")
    return (
        f"{named[1] if named else platform.processor()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}; "
        + ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=Path, metavar="DATA")
    add("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    add("--rounds", type=int, default=3, help="timings of each contender, in turn (default: 3)")
    add = parser.add_argument_group("time to quality").add_argument
    add("--corpora", nargs="+", choices=CORPORA, default=list(CORPORA))
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--preset", default="tiny", help="(default: tiny)")
    add("--peer-seconds", type=float, default=120, help="each peer run's budget (default: 120)")
    options = vars(parser.parse_args())
    measures, data = options.pop("only"), options.pop("data").absolute()
    needed = [*(name for files in CORPORA.values() for name in files), *training.PAIR_FILES]
    if missing := sorted({name for name in needed if not (data / name).is_file()}):
        parser.error(f"{data} lacks {', '.join(missing)}")
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(data, Path(scratch), **options)
        for name in measures:
            MEASURES[name](bench)


if __name__ == "__main__":
    main()
