"""`xlm vocab`: describe a vocabulary, show how it splits sentences, and measure it on a text."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xlm.cli.common import add_reading_arguments, named_sources
from xlm.cli.parser import Parser

if TYPE_CHECKING:
    from xlm.text.tokenizer import Tokenizer

_SHOWN_TOKENS = 15  # of the commonest and of the rarest, which is about a line of each
# The rows of the table for --data, each with the format of its numbers.
_USAGE_FORMATS = {
    "words": ",",
    "tokens": ",",
    "types": ",",
    "tokens_per_word": ".2f",
    "unknown_rate": ".2%",
    "byte_fallback_rate": ".2%",
}


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CKPT",
        nargs="?",
        default="./checkpoints",
        help="a checkpoint, run folder, text.field, sentencepiece model or Hugging Face model "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--text", action="append", default=[], help="show how this sentence splits; may be repeated"
    )
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        default=[],
        metavar="DATA",
        help="measure the vocabulary on this text, named as for --train",
    )
    add_reading_arguments(parser)


def run(flags: dict[str, Any]) -> int:
    from xlm.evaluation.vocabulary import usage_by_language
    from xlm.loading import load_vocabulary

    tokenizer, counts = load_vocabulary(flags["checkpoint"])
    special_ids = sorted(set(tokenizer.controls.values()))
    report: dict[str, Any] = {
        "size": len(tokenizer),
        "kind": tokenizer.splitter.kind,
        "special_tokens": [tokenizer.tokens[i] for i in special_ids],
    }
    if counts:
        report |= _training_frequencies(tokenizer, counts)
    if flags["text"]:
        report |= _split_texts(tokenizer, flags["text"])
    with named_sources(flags, pairs=False) as find:
        usage = usage_by_language(tokenizer, find(flags["data"]))

    if flags["json"]:
        print(json.dumps(report | usage, ensure_ascii=False))
    else:
        print("\n".join(_summary_lines(report) + _usage_lines(usage)))
    return 0


def _training_frequencies(tokenizer: "Tokenizer", counts: Sequence[int]) -> dict[str, Any]:
    special_ids = set(tokenizer.controls.values())
    used = []
    for token_id, count in enumerate(counts):
        if count and token_id not in special_ids:
            used.append((tokenizer.tokens[token_id], count))
    used.sort(key=lambda token_and_count: token_and_count[1], reverse=True)
    return {
        "unused": len(tokenizer) - len(special_ids) - len(used),
        "commonest": used[:_SHOWN_TOKENS],
        "rarest": used[::-1][:_SHOWN_TOKENS],
    }


def _split_texts(tokenizer: "Tokenizer", texts: Sequence[str]) -> dict[str, Any]:
    from xlm.text.tokenizer import checked

    ids_by_text = []
    tokens_by_text = []
    for text in texts:
        ids = tokenizer.encode(checked(text))
        ids_by_text.append(ids)
        tokens_by_text.append([tokenizer.tokens[i] for i in ids])
    return {"ids": ids_by_text, "tokens": tokens_by_text}


def _summary_lines(report: dict[str, Any]) -> list[str]:
    from xlm.text.tokenizer import on_one_line

    rows = [
        ("Size", f"{report['size']:,} types, {report['kind']}"),
        ("Special", " ".join(report["special_tokens"])),
    ]
    if "unused" in report:
        for key in ("commonest", "rarest"):
            entries = [f"{token} {count:,}" for token, count in report[key]]
            rows.append((key.title(), "  ".join(entries)))
        rows.append(("Unused", f"{report['unused']:,} types do not occur in the training text"))
    if "tokens" in report:
        for tokens, ids in zip(report["tokens"], report["ids"], strict=True):
            rows.append(("Tokens", " ".join(tokens)))
            rows.append(("Ids", " ".join(map(str, ids))))
    return [f"{title:10} {on_one_line(text)}" for title, text in rows]


def _usage_lines(usage: dict[str, Any]) -> list[str]:
    """Return a table with a column for each language, and then a line for each two of them."""
    if not usage:
        return []
    languages = []
    overlaps = []
    for key, value in usage.items():
        _, name, metric = key.split("/")
        if metric == "words":
            languages.append(name)
        elif metric == "overlap":
            overlaps.append(f"{name} overlap: {value:.1%} of the types that either uses")

    lines = ["", _table_row("", languages)]
    for metric, style in _USAGE_FORMATS.items():
        cells = [format(usage[f"vocab/{language}/{metric}"], style) for language in languages]
        lines.append(_table_row(metric.replace("_", " "), cells))
    return lines + overlaps


def _table_row(title: str, cells: Sequence[str]) -> str:
    return f"{title:20}" + "".join(f"{cell:>12}" for cell in cells)
