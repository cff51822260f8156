"""`xlm align`: link the words of sentence pairs, and score the links."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from xlm.align.options import AlignCommandOptions
from xlm.cli.common import (
    add_checkpoint_and_data,
    add_model_arguments,
    add_reading_arguments,
    input_files,
    named_sources,
    open_model,
    options_in,
)
from xlm.cli.output import guard_output, text_output
from xlm.cli.parser import Parser
from xlm.config import TrainOptions
from xlm.errors import DataError, OptionError

if TYPE_CHECKING:
    from xlm.align.gold import Gold


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --data PAIRS [--output FILE] [--gold FILE] [options]"
    add_checkpoint_and_data(
        parser,
        metavar="PAIRS",
        help="sentence pairs, named as for --train; words are split at spaces",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="where to write a line of i-j links for each pair, counted from 0 (default: standard "
        "output, unless --gold prints scores there)",
    )
    add_reading_arguments(parser)
    parser.add_options(TrainOptions, only=("trust_data",))
    parser.add_options(AlignCommandOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, AlignCommandOptions)
    if flags["json"] and not options.gold:
        raise OptionError(
            "--json prints the scores against --gold. Name that file, or omit --json."
        )

    from xlm.align.aligner import Aligner
    from xlm.data.languages import UNNAMED_PAIR

    # The files are read before the model, so that a fault in them shows early.
    pairs, languages, inputs = _read_data(flags, options)
    gold = None
    if options.gold:
        gold = _read_gold(options.gold, options.gold_base, pairs, flags.get("encoding"))

    network = open_model(flags).network(options.adapter)
    aligner = Aligner(network, options, () if languages == UNNAMED_PAIR else languages)
    bar = tqdm(aligner(pairs), total=len(pairs), unit="pair", disable=None, delay=2, leave=False)
    predicted = []
    with text_output(flags["output"], inputs) as write:
        for links in bar:
            if gold:
                predicted.append(links)
            # With --gold, standard output is for the scores.
            if flags["output"] or not gold:
                write(" ".join(f"{i}-{j}" for i, j in links) + "\n")
    if gold:
        _print_scores(gold.scores(predicted), f"align/{'-'.join(languages)}", flags["json"])
    return 0


def _read_data(
    flags: dict[str, Any], options: AlignCommandOptions
) -> tuple[list[tuple[str, str]], tuple[str, ...], list[Path]]:
    """Return the pairs that --data names, their two languages, and the files that were read."""
    from xlm.align.pairs import read_pairs
    from xlm.check.questions import require_in_step

    with named_sources(flags, pairs=True) as find:
        source, *others = find(flags["data"])
        if others or len(source.languages) != 2:
            raise DataError(
                "--data must be the pairs of two languages: a table (en,de=pairs.tsv), lines of "
                "`source ||| target`, or two aligned files (en,de=test.en,test.de)."
            )
        inputs = guard_output(flags, *source.paths, options.gold)
        pairs = read_pairs(source)
        if not flags.get("trust_data"):
            require_in_step(source)
        return pairs, source.languages, inputs


def _read_gold(
    name: str, base: int | None, pairs: list[tuple[str, str]], encoding: str | None
) -> "Gold":
    from xlm.align.gold import Gold

    sizes = [(len(source.split()), len(target.split())) for source, target in pairs]
    with input_files(name, encoding) as paths:
        if len(paths) > 1:
            raise OptionError(f"--gold {name} names several files. Name one.")
        return Gold(paths[0], sizes, base)


def _print_scores(scores: dict[str, float], subject: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps({f"{subject}/{metric}": score for metric, score in scores.items()}))
    else:
        print(
            f"{subject}  AER {scores['aer']:.1%} (the diagonal: {scores['aer_diagonal']:.1%}), "
            f"precision {scores['precision']:.1%}, recall {scores['recall']:.1%}"
        )
