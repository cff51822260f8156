"""Test XLM's claims on Multi30k, carry classifiers across languages, and print Markdown tables.

    pip install -e '.[bench]'
    python -m benchmarks.transfer DATA runs/transfer

DATA holds multi30k/{train,val,test_2016_flickr}.{en,de,cs}, and sib200/ and xnli/ with
{train,valid,test}.LANG.tsv. Runs are kept: the command resumes them, or only scores them again.
"""

import argparse
from pathlib import Path

from benchmarks.speed.__main__ import describe_machine
from benchmarks.transfer.claims import alignment, contrastive, few_lines, few_pairs
from benchmarks.transfer.classifiers import sib200, xnli
from benchmarks.transfer.lab import Lab

PARTS = {
    each.__name__: each for each in (alignment, few_lines, few_pairs, contrastive, sib200, xnli)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.transfer",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=Path, metavar="DATA")
    add("runs", type=Path, metavar="RUNS")
    add("--only", nargs="+", choices=PARTS, default=list(PARTS))
    add("--seeds", nargs="+", type=int, default=[1, 2], help="for Multi30k (default: 1 2)")
    options = parser.parse_args()
    for name in options.only:
        if not (
            folder := options.data / (name if name in ("sib200", "xnli") else "multi30k")
        ).is_dir():
            parser.error(f"there is no folder {folder}")
    options.runs.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    for name in options.only:
        PARTS[name](Lab(options.data.absolute(), options.runs.absolute(), options.seeds))


if __name__ == "__main__":
    main()
