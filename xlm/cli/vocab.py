"""`xlm vocab`."""

import json
from typing import Any

from xlm.cli.common import add_reading_arguments, named_sources
from xlm.cli.parser import Parser

_SHOWN = 15
_FORMATS = {
    "words": ",",
    "tokens": ",",
    "types": ",",
    "tokens_per_word": ".2f",
    "unknown_rate": ".2%",
    "byte_fallback_rate": ".2%",
}


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", nargs="?", default="./checkpoints",
        help="a checkpoint, run folder, text.field, sentencepiece model or Hugging Face model "
        "(default: %(default)s)")  # fmt: skip
    add(
        "--text", action="append", default=[], help="show how this sentence splits; may be repeated"
    )
    add("--data", nargs="+", action="extend", default=[], metavar="DATA",
        help="measure the vocabulary on this text, named as for --train")  # fmt: skip
    add_reading_arguments(parser)


def run(flags: dict[str, Any]) -> int:
    from xlm.evaluation.vocabulary import usage_by_language
    from xlm.loading import load_vocabulary
    from xlm.text.tokenizer import checked

    tokenizer, counts = load_vocabulary(flags["checkpoint"])
    special = sorted({*tokenizer.controls.values()})
    report: dict[str, Any] = {
        "size": len(tokenizer),
        "kind": tokenizer.splitter.kind,
        "special_tokens": [tokenizer.tokens[i] for i in special],
    }
    if counts:
        seen = [(tokenizer.tokens[i], n) for i, n in enumerate(counts) if n and i not in special]
        seen.sort(key=lambda entry: -entry[1])
        report["unused"] = len(tokenizer) - len(special) - len(seen)
        report |= {"commonest": seen[:_SHOWN], "rarest": seen[::-1][:_SHOWN]}
    if flags["text"]:
        report["ids"] = [tokenizer.encode(checked(text)) for text in flags["text"]]
        report["tokens"] = [[tokenizer.tokens[i] for i in ids] for ids in report["ids"]]
    with named_sources(flags, pairs=False) as find:
        report |= usage_by_language(tokenizer, find(flags["data"]))
    print(json.dumps(report, ensure_ascii=False) if flags["json"] else _readable(report))
    return 0


def _readable(report: dict[str, Any]) -> str:
    from xlm.text.tokenizer import on_one_line

    rows = [
        ("Size", f"{report['size']:,} types, {report['kind']}"),
        ("Special", " ".join(report["special_tokens"])),
    ]
    if "unused" in report:
        for name in ("commonest", "rarest"):
            rows.append((name.title(), "  ".join(f"{token} {n:,}" for token, n in report[name])))
        rows.append(("Unused", f"{report['unused']:,} types do not occur in the training text"))
    for tokens, ids in zip(report.get("tokens", ()), report.get("ids", ()), strict=True):
        rows += [("Tokens", " ".join(tokens)), ("Ids", " ".join(map(str, ids)))]
    lines = [f"{title:10} {on_one_line(text)}" for title, text in rows]

    scores = [(*name.split("/")[1:], value) for name, value in report.items() if "/" in name]
    if languages := [name for name, metric, _ in scores if metric == "words"]:
        lines += ["", " " * 20 + "".join(f"{language:>12}" for language in languages)]
        for metric, style in _FORMATS.items():
            cells = (f"{report[f'vocab/{language}/{metric}']:>12{style}}" for language in languages)
            lines.append(f"{metric.replace('_', ' '):20}" + "".join(cells))
    lines += [
        f"{name} overlap: {value:.1%} of the types that either uses"
        for name, metric, value in scores
        if metric == "overlap"
    ]
    return "\n".join(lines)
