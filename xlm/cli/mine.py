"""`xlm mine`: find the translations in two unaligned texts."""

import logging
from typing import Any

from xlm.cli.common import (
    READING_OPTIONS,
    add_checkpoint_and_data,
    add_model_arguments,
    named_sources,
    open_model,
    options_in,
)
from xlm.cli.output import guard_output, require_tsv_name, text_output
from xlm.cli.parser import Parser
from xlm.config import TrainOptions
from xlm.errors import DataError
from xlm.mine.options import MineOptions
from xlm.paths import shell_line

log = logging.getLogger(__name__)


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --data LANG=FILE LANG=FILE --output PAIRS.tsv [options]"
    add_checkpoint_and_data(
        parser,
        metavar="DATA",
        help="text in two languages, a sentence a line, named as for --train",
    )
    parser.add_argument(
        "--output",
        metavar="PAIRS.tsv",
        help="where to write the pairs and their margins, the best first (default: standard "
        "output)",
    )
    parser.add_options(TrainOptions, only=READING_OPTIONS)
    parser.add_options(MineOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, MineOptions)
    output = flags["output"]
    require_tsv_name(output, "the pairs are")

    from xlm.mine.files import mined_table, read_texts
    from xlm.mine.margin import mine

    with named_sources(flags, pairs=False) as find:
        sources = find(flags["data"])
        paths = []
        for source in sources:
            paths += source.paths
        guard_output(flags, *paths)
        with text_output(output, paths) as write:
            texts = read_texts(sources)
            languages = list(texts)
            network = open_model(flags).network(options.adapter)
            pairs = mine(network, list(texts.values()), options, languages)
            sizes = " and ".join(f"{len(lines):,}" for lines in texts.values())
            if not pairs:
                raise DataError(
                    f"no pair among {sizes} lines has a margin of {options.threshold:g}. Lower "
                    "--threshold, or use a model that knows both languages."
                )
            write(mined_table(pairs, languages))

    log.info("Found %s pairs among %s lines.", f"{len(pairs):,}", sizes)
    copies = [pair for pair in pairs if pair.source == pair.target]
    if copies:
        log.warning(
            "%s of them have one text on both sides; `xlm clean` drops those.", f"{len(copies):,}"
        )
    if output not in (None, "-"):
        log.info("Train with: %s", shell_line(["--train", f"{','.join(languages)}={output}"]))
    return 0
