"""Measure xlm beside transformers, CTranslate2 and sentencepiece, and print Markdown tables.

    pip install -e '.[bench]'
    python -m benchmarks.speed DATA

DATA holds multi30k/{train,val}.{en,de}, wikitext-2/{train,valid}.txt and yoruba-news/news.yor,
and for `versions` masakhaner/hau/{train,dev}.txt.
"""

import tempfile
from pathlib import Path

from benchmarks.command import add_rounds, describe_machine, parser_for, require_data
from benchmarks.speed import decoding, preparing, quality, training, versions
from benchmarks.speed.bench import CORPORA, TASKS, Bench

MEASURES = {
    "throughput": training.throughput,
    "versions": versions.compare,
    "processes": training.processes,
    "memory": training.memory,
    "padding": training.padding,
    "decoding": decoding.decoding,
    "preparing": preparing.preparing,
    "quality": quality.time_to_quality,
}


def main() -> None:
    parser = parser_for("speed", __doc__, MEASURES)
    add_rounds(parser)
    parser.add_argument(
        "--baseline", type=Path, help="a checkout of another version of xlm, for `versions`"
    )
    add = parser.add_argument_group("time to quality").add_argument
    add("--corpora", nargs="+", choices=CORPORA, default=["wikitext-2", "yoruba-news"])
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--preset", default="tiny", help="(default: tiny)")
    add("--peer-seconds", type=float, default=120, help="each peer run's budget (default: 120)")
    add("--tuning-seconds", type=float, default=0, help="tune the peers in runs of this length")
    add("--first-lead", type=float, default=4, help="the lead that xlm tries first (default: 4)")
    add("--rates", type=Path, help="a JSON file that keeps the tuned peers, for later races")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="(default: 1 2 3)")
    options = vars(parser.parse_args())
    measures = options.pop("only")
    data = options.pop("data")
    needed = list(training.PAIR_FILES)
    for files in CORPORA.values():
        needed += files
    require_data(parser, data, needed)
    print(describe_machine("transformers", "ctranslate2", "sentencepiece"))
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(data, Path(scratch), **options)
        for name in measures:
            MEASURES[name](bench)


if __name__ == "__main__":
    main()
