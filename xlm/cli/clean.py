"""`xlm clean`: write a corpus without its bad rows, and those rows with the reason for each."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from xlm.cli.common import add_reading_arguments, named_sources
from xlm.cli.output import output_folder
from xlm.cli.parser import Parser
from xlm.config import TrainOptions
from xlm.errors import StorageError
from xlm.paths import shell_line, user_path

if TYPE_CHECKING:
    from xlm.check.cleaning import Cleaner
    from xlm.data.formats import Source

log = logging.getLogger(__name__)

_DROPPED = "dropped.jsonl"


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "data", metavar="DATA", nargs="+", help="text or pairs, named as for --train"
    )
    parser.add_argument(
        "--output",
        required=True,
        metavar="DIR",
        help=f"a new or empty folder, for a file of each language and {_DROPPED}",
    )
    parser.add_argument(
        "--exclude",
        nargs="+",
        action="extend",
        default=[],
        metavar="DATA",
        help="validation or test data: drop every row that shares a text with it",
    )
    add_reading_arguments(parser)
    parser.add_options(TrainOptions, only=("trust_data",))


def run(flags: dict[str, Any]) -> int:
    from xlm.check.cleaning import Cleaner, misaligned_lines
    from xlm.check.swaps import require_right_order
    from xlm.data.splits import TRAIN, choose_files

    folder = user_path(flags["output"])
    _require_empty(folder)
    # For each language or pair: how many rows were kept, and how many dropped for each reason.
    verdicts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    train_arguments = []
    is_trusted = flags.get("trust_data")

    # No file appears before all are whole, so a failure leaves no corpus that looks complete.
    with named_sources(flags, pairs=True) as find:
        choice = choose_files(flags["data"], TRAIN)
        for note in choice.notes:
            log.info("%s", note)
        sources = find(choice.specs)
        if not is_trusted:
            # The output's names would vouch for the wrong languages.
            require_right_order(sources)
        inputs = []
        for source in sources:
            inputs += source.paths
        with output_folder(flags["output"], inputs) as files:
            dropped_file = files.open(_DROPPED)
            cleaner = Cleaner(find(flags["exclude"]))
            for number, source in enumerate(sources, start=1):
                stem = "clean" if len(sources) == 1 else f"clean-{number}"
                names = _output_names(stem, source.languages)
                side_files = [files.open(name) for name in names]
                misaligned = {} if is_trusted else misaligned_lines(source)
                counts = _clean_source(source, cleaner, misaligned, side_files, dropped_file)
                verdicts["-".join(source.languages)].update(counts)
                paths = ",".join(str(folder / name) for name in names)
                train_arguments.append(f"{','.join(source.languages)}={paths}")

    if flags["json"]:
        print(json.dumps(_json_report(verdicts)))
    else:
        print(_text_report(verdicts))
    train_flag = shell_line(["--train", *train_arguments])
    log.info("The dropped rows are in %s. Train with: %s", folder / _DROPPED, train_flag)
    return 0


def _require_empty(folder: Path) -> None:
    if not folder.exists():
        return
    # Hidden files, such as .gitkeep, do not count.
    if not folder.is_dir() or any(folder.glob("[!.]*")):
        raise StorageError(
            f"{folder} is not an empty folder, and nothing is replaced. Name another."
        )


def _output_names(stem: str, languages: Sequence[str]) -> list[str]:
    """Return a file for each language, named so that `--train DIR/clean*` pairs them up."""
    names = []
    for language in languages:
        suffix = "txt" if language == "und" else language  # und is text of no named language
        names.append(f"{stem}.{suffix}")
    return names


def _clean_source(
    source: "Source",
    cleaner: "Cleaner",
    misaligned: Mapping[Path, set[int]],
    side_files: Sequence[IO[bytes]],
    dropped_file: IO[bytes],
) -> Counter[str]:
    """Write each row to the `side_files` or to the `dropped_file`, and count the verdicts."""
    from xlm.check.cleaning import Profile, whole_rows
    from xlm.data.blocks import Findings

    profile = Profile(source)
    findings = Findings()
    counts = Counter(kept=0)
    for row in whole_rows(source, findings):
        is_misaligned = row.line in misaligned.get(row.path, ())
        reason = "misaligned" if is_misaligned else cleaner.judge(row.texts, profile)
        if reason is None:
            counts["kept"] += 1
            for file, text in zip(side_files, row.texts, strict=True):
                _write_line(file, text)
        else:
            counts[reason] += 1
            texts = dict(zip(source.languages, row.texts, strict=True))
            record = {"reason": reason, "file": str(row.path), "line": row.line, "texts": texts}
            _write_line(dropped_file, json.dumps(record, ensure_ascii=False))
    for note in findings.describe(source.name, source.paths):
        log.info("%s", note)
    return counts


def _write_line(file: IO[bytes], line: str) -> None:
    # A dropped row's record holds its file's name, which may not be valid Unicode.
    file.write(f"{line}\n".encode(errors="backslashreplace"))


def _json_report(verdicts: dict[str, Counter[str]]) -> dict[str, int]:
    report = {}
    for name, counts in verdicts.items():
        for verdict, count in counts.items():
            report[f"clean/{name}/{verdict}"] = count
    return report


def _text_report(verdicts: dict[str, Counter[str]]) -> str:
    lines = []
    for name, counts in verdicts.items():
        lines.append(f"{name}: kept {counts['kept']:,} of {counts.total():,}")
        for verdict, count in counts.most_common():
            if verdict != "kept":
                lines.append(f"  {verdict.replace('_', ' ')}: {count:,}")
    return "\n".join(lines)
