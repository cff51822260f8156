"""`xlm lexicon`: write a translator's word list."""

from typing import Any

from xlm.cli.common import options_in
from xlm.cli.output import guard_output, require_tsv_name, text_output
from xlm.cli.parser import Parser
from xlm.config.inference import LexiconOptions
from xlm.tsv import as_tsv


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT [--output WORDS.tsv] [options]"
    parser.add_argument("checkpoint", metavar="CKPT", help="a checkpoint, or a run folder's best")
    parser.add_argument(
        "--output", metavar="WORDS.tsv", help="where to write it (default: standard output)"
    )
    parser.add_argument("--task", help="repeat a custom task's name, to allow importing its module")
    parser.add_options(LexiconOptions)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, LexiconOptions)
    require_tsv_name(flags["output"], "the word list is")
    guard_output(flags)

    from xlm.model import load

    model = load(flags["checkpoint"], device="cpu", task=flags["task"])
    rows = [["source", "target", "probability", "count"]]
    for entry in model.lexicon(**options.to_dict()):
        rows.append([entry.source, entry.target, f"{entry.probability:.3f}", f"{entry.count:.2f}"])
    # The words tell of the training text, so the list is as private as the model.
    with text_output(flags["output"], [model.path]) as write:
        write(as_tsv(rows))
    return 0
