"""Test XLM's claims on Multi30k, carry classifiers across languages, and print Markdown tables.

    pip install -e '.[bench]'
    python -m benchmarks.transfer DATA runs/transfer

DATA holds multi30k/{train,val,test_2016_flickr}.{en,de,cs}, and sib200/ and xnli/ with
{train,valid,test}.LANG.tsv. Runs are kept: the command resumes them, or only scores them again.
"""

from pathlib import Path

from benchmarks.command import describe_machine, parser_for, require_data
from benchmarks.lab import Lab
from benchmarks.transfer.claims import alignment, contrastive, few_lines, few_pairs
from benchmarks.transfer.classifiers import sib200, xnli

PARTS = {
    part.__name__: part for part in (alignment, few_lines, few_pairs, contrastive, sib200, xnli)
}


def main() -> None:
    parser = parser_for("transfer", __doc__, PARTS)
    add = parser.add_argument
    add("runs", type=Path, metavar="RUNS")
    add("--seeds", nargs="+", type=int, default=[1, 2], help="for Multi30k (default: 1 2)")
    options = parser.parse_args()
    folders = [name if name in ("sib200", "xnli") else "multi30k" for name in options.only]
    require_data(parser, options.data, folders)
    options.runs.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    for name in options.only:
        PARTS[name](Lab(options.data, options.runs.absolute(), options.seeds))


if __name__ == "__main__":
    main()
