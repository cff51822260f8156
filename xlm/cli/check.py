"""`xlm check`."""

import json
from typing import TYPE_CHECKING, Any

from xlm.cli.common import add_reading_arguments, named_sources
from xlm.cli.parser import Parser
from xlm.errors import DataError

if TYPE_CHECKING:
    from xlm.check.inspection import Inspection


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "data", metavar="DATA", nargs="+", help="text or pairs, named as for --train"
    )
    parser.add_argument(
        "--valid", nargs="+", action="extend", default=[], metavar="DATA",
        help="validation data, which is also compared with the training data",
    )  # fmt: skip
    add_reading_arguments(parser)


def run(flags: dict[str, Any]) -> int:
    from xlm.check.inspection import Inspection
    from xlm.check.statistics import slow_checks
    from xlm.data.sources import named_alike

    inspection, failure = Inspection(slow_checks), None
    with named_sources(flags, pairs=True) as find:
        train = find(flags["data"])
        known = [source.languages for source in train]
        valid = [named_alike(source, known) for source in find(flags["valid"])]
        try:
            inspection.read(train, valid)
        except DataError as error:
            failure = error  # the data read so far may show where the fault lies
    if not failure or any(figures.get("lines") for figures in inspection.figures().values()):
        as_json = flags["json"] and json.dumps(_flat(inspection), ensure_ascii=False)
        print(as_json or _readable(inspection, is_whole=not failure))
    if failure:
        raise failure
    return 0


def _flat(inspection: "Inspection") -> dict[str, Any]:
    report: dict[str, Any] = {"notes": inspection.notes}
    problems = inspection.problems()
    for name, figures in inspection.figures().items():
        report |= {f"{name}/{key}": value for key, value in figures.items()}
        for problem in problems[name]:
            report[f"{name}/{problem.key}"] = problem.count
            places = [f"{inspection.files[file]}:{line}" for file, line in problem.places]
            report |= {f"{name}/{problem.key}_at": places} if places else {}
    return report


def _readable(inspection: "Inspection", is_whole: bool) -> str:
    lines = list(inspection.notes)
    problems = inspection.problems()
    for name, figures in inspection.figures().items():
        title = name.rpartition("/")[2] + (" (validation)" if name.startswith("valid/") else "")
        sizes = (
            f"{figures[k]:,} {k}" for k in ("pairs", "lines", "words", "characters") if k in figures
        )
        lines.append(f"{title}: {', '.join(sizes)}")
        for label, prefix, style in (
            ("words a line", "words_per_line_", ","),
            ("scripts", "script_", ".1%"),
        ):
            keys = [key for key in figures if key.startswith(prefix)]
            if listed := ", ".join(f"{k.removeprefix(prefix)} {figures[k]:{style}}" for k in keys):
                lines.append(f"  {label}: {listed}")
        lines += [f"  ! {each.describe(inspection.files)}" for each in problems[name] if each.count]
    training = [name for name in problems if not name.startswith("valid/")]
    if len(training) > 1 and not any("-" in name for name in training):
        lines.append("No files were read as pairs. To align two: en,de=FILE,FILE")
    if is_whole and not any(each.count for some in problems.values() for each in some):
        lines.append("Found no problems.")
    return "\n".join(lines)
