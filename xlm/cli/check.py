"""`xlm check`: print the sizes and the problems of a corpus."""

import itertools
import json
from typing import TYPE_CHECKING, Any

from xlm.cli.common import add_reading_arguments, named_sources
from xlm.cli.parser import Parser
from xlm.errors import DataError

if TYPE_CHECKING:
    from xlm.check.inspection import Inspection, Section


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "data", metavar="DATA", nargs="+", help="text or pairs, named as for --train"
    )
    parser.add_argument(
        "--valid",
        nargs="+",
        action="extend",
        default=[],
        metavar="DATA",
        help="validation data, which is also compared with the training data",
    )
    add_reading_arguments(parser)


def run(flags: dict[str, Any]) -> int:
    from xlm.check.inspection import Inspection
    from xlm.data.sources import named_alike, spelt_alike
    from xlm.data.splits import DEV, TRAIN, choose_files

    inspection = Inspection(thorough=True)
    with named_sources(flags, pairs=True) as find:
        train_choice = choose_files(flags["data"], TRAIN, or_all=True)
        valid_choice = choose_files(flags["valid"], DEV, or_all=True)
        inspection.notes += train_choice.notes + valid_choice.notes
        train = find(train_choice.specs)
        train_languages = [source.languages for source in train]
        names = list(dict.fromkeys(itertools.chain.from_iterable(train_languages)))
        valid = []
        for source in find(valid_choice.specs or train_choice.dev_specs):
            valid.append(named_alike(spelt_alike(source, names), train_languages))
        try:
            inspection.read(train, valid)
        except DataError:
            # The data read so far may show where the fault lies.
            if any(section.figures().get("lines") for section in inspection.sections()):
                _print_report(inspection, as_json=flags["json"], is_complete=False)
            raise
    _print_report(inspection, as_json=flags["json"], is_complete=True)
    return 0


def _print_report(inspection: "Inspection", as_json: bool, is_complete: bool) -> None:
    if as_json:
        print(json.dumps(_json_report(inspection), ensure_ascii=False))
    else:
        print(_text_report(inspection, is_complete))


def _json_report(inspection: "Inspection") -> dict[str, Any]:
    """Return one flat object, whose keys are [valid/]check/LANG/NAME."""
    report: dict[str, Any] = {"notes": inspection.notes}
    if inspection.swap:
        report["check/swapped"] = inspection.swap
    for section in inspection.sections():
        prefix = f"check/{section.name}"
        if section.is_validation:
            prefix = f"valid/{prefix}"
        for key, value in section.figures().items():
            report[f"{prefix}/{key}"] = value
        for problem in section.problems():
            report[f"{prefix}/{problem.key}"] = problem.count
            if problem.places:
                places = [f"{inspection.files[file]}:{line}" for file, line in problem.places]
                report[f"{prefix}/{problem.key}_at"] = places
    return report


def _text_report(inspection: "Inspection", is_complete: bool) -> str:
    lines = list(inspection.notes)
    has_problems = False
    for section in inspection.sections():
        lines += _figure_lines(section)
        for problem in section.problems():
            if problem.count:
                lines.append(f"  ! {problem.describe(inspection.files)}")
                has_problems = True
    if inspection.swap:
        lines.append(f"! {inspection.swap}")
        has_problems = True

    names = [section.name for section in inspection.sections() if not section.is_validation]
    has_pairs = any("-" in name for name in names)
    if len(names) > 1 and not has_pairs:
        lines.append("No files were read as pairs. To align two: en,de=FILE,FILE")
    if is_complete and not has_problems:
        lines.append("Found no problems.")
    return "\n".join(lines)


def _figure_lines(section: "Section") -> list[str]:
    sizes = []
    line_lengths = []
    scripts = []
    for key, value in section.figures().items():
        if key.startswith("words_per_line_"):
            line_lengths.append(f"{key.removeprefix('words_per_line_')} {value:,}")
        elif key.startswith("script_"):
            scripts.append(f"{key.removeprefix('script_')} {value:.1%}")
        else:
            sizes.append(f"{value:,} {key}")

    title = f"{section.name} (validation)" if section.is_validation else section.name
    lines = [f"{title}: {', '.join(sizes)}"]
    if line_lengths:
        lines.append(f"  words a line: {', '.join(line_lengths)}")
    if scripts:
        lines.append(f"  scripts: {', '.join(scripts)}")
    return lines
