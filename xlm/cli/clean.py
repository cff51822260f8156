"""`xlm clean`."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlm.cli.common import add_reading_arguments, named_sources
from xlm.cli.output import output_file
from xlm.cli.parser import Parser
from xlm.errors import StorageError
from xlm.paths import shell_line, user_path

if TYPE_CHECKING:
    from xlm.data.sources import Source

log = logging.getLogger(__name__)

_DROPPED = "dropped.jsonl"


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", nargs="+", help="text or pairs, named as for --train")
    add("--output", required=True, metavar="DIR",
        help=f"a new or empty folder, for a file of each language and {_DROPPED}")  # fmt: skip
    add("--exclude", nargs="+", action="extend", default=[], metavar="DATA",
        help="validation or test data: drop every row that shares a text with it")  # fmt: skip
    add_reading_arguments(parser)


def run(flags: dict[str, Any]) -> int:
    from xlm.check.cleaning import Cleaner, whole_rows
    from xlm.data.reader import Findings

    folder = user_path(flags["output"])
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise StorageError(
            f"{folder} is not an empty folder, and nothing is replaced. Name another."
        )
    counts, specs = Counter[str](), []
    # No file appears before all are whole, so a failure leaves no corpus that looks complete.
    with named_sources(flags, pairs=True) as find, ExitStack() as files:
        sources, cleaner = find(flags["data"]), Cleaner(find(flags["exclude"]))
        dropped = files.enter_context(output_file(str(folder / _DROPPED)))
        for source, paths in zip(sources, _outputs(sources, folder), strict=True):
            sides = [files.enter_context(output_file(str(path))) for path in paths]
            judge, findings = cleaner.judge_for(source), Findings()
            name = f"clean/{'-'.join(source.languages)}"
            counts[f"{name}/kept"] += 0
            for path, line, texts in whole_rows(source, findings):
                counts[f"{name}/{(reason := judge(texts)) or 'kept'}"] += 1
                if reason:
                    row = {"reason": reason, "file": str(path), "line": line}
                    row["texts"] = dict(zip(source.languages, texts, strict=True))
                    dropped.write(_encoded(json.dumps(row, ensure_ascii=False)))
                    continue
                for side, text in zip(sides, texts, strict=True):
                    side.write(_encoded(text))
            for note in findings.describe(source.name, source.paths):
                log.info("%s", note)
            specs.append(f"{','.join(source.languages)}={','.join(map(str, paths))}")
    print(json.dumps(counts) if flags["json"] else _readable(counts))
    log.info("The dropped rows are in %s. Train with: %s", folder / _DROPPED,
             shell_line(["--train", *specs]))  # fmt: skip
    return 0


def _encoded(line: str) -> bytes:
    return f"{line}\n".encode(errors="backslashreplace")  # a file's name may be no valid text


def _outputs(sources: Sequence["Source"], folder: Path) -> Iterator[list[Path]]:
    """Yield each source's aligned files, named so that `--train DIR/clean*` pairs them up."""
    for number, source in enumerate(sources, start=1):
        stem = "clean" + f"-{number}" * (len(sources) > 1)
        suffixes = ("txt" if name == "und" else name for name in source.languages)
        yield [folder / f"{stem}.{suffix}" for suffix in suffixes]


def _readable(counts: Counter[str]) -> str:
    by_language: dict[str, Counter[str]] = {}
    for key, count in counts.items():
        _, language, reason = key.split("/")
        by_language.setdefault(language, Counter())[reason] = count
    lines = []
    for language, own in by_language.items():
        total = own.total()
        lines.append(f"{language}: kept {own.pop('kept'):,} of {total:,}")
        lines += [f"  {reason.replace('_', ' ')}: {count:,}" for reason, count in own.most_common()]
    return "\n".join(lines)
