"""The findings at which a run stops and asks, since it would learn or score the wrong text."""

from collections.abc import Sequence
from typing import NamedTuple

from xlm.check.base import IF_DATA_IS_RIGHT
from xlm.check.inspection import Inspection, Tally, quick_tallies
from xlm.check.swaps import require_right_order
from xlm.data.cache import Cache
from xlm.data.formats import ALIGNED, TABLE, TEXT, Source
from xlm.data.languages import identify
from xlm.errors import DataError
from xlm.paths import shell_line

# So few rows never stop a run, however small their file. Nor does so small a part of a language.
_FEW_ROWS = 5
_NEGLIGIBLE_SHARE = 0.002
_LONGEST_CODE = 3  # of a language that the registry lacks; a longer name says what a side holds


class Limit(NamedTuple):
    share: float  # of a file's rows
    advice: str


_CLEAN = "drop those rows with `{clean}`"
# Only lines with an accent show damage, so a tenth of them means that the whole file has it.
_DAMAGE_LIMITS = {
    "misdecoded": Limit(0.1, f"Get the file again as UTF-8, repair it with ftfy, or {_CLEAN}"),
    "lost_characters": Limit(0.1, f"Get the file again as UTF-8, or {_CLEAN}"),
    "control_characters": Limit(0.1, f"Remove the characters, or {_CLEAN}"),
}
_MARKUP_LIMITS = {
    # Sound text from the web or from software has a tag on up to a tenth of its lines.
    "markup": Limit(0.25, "Give the plain text, without tags and with its entities decoded"),
    "subwords": Limit(0.1, "Give the text as it was before it was split: xlm splits it itself"),
    # A third of a subtitle file's lines are times, or a quarter if cues have two lines.
    "annotations": Limit(0.2, "Give the sentences alone, one a line"),
}
_SLIP_LIMIT = Limit(0.01, f"Look for a line that is missing or split near there, or {_CLEAN}")
# Loose translations, such as a dictionary's examples, look unrelated for some dozens of rows.
_UNRELATED_LIMIT = Limit(
    0.05,
    f"See that both sides are of one corpus and in one order, with no lines missing, or {_CLEAN}",
)
# Names and headings make up to a tenth of a corpus copies.
_COPY_LIMIT = Limit(0.25, f"See that each side is in its own language, or {_CLEAN}")
_ONE_VALUE_LIMIT = Limit(0.1, "If that marks a missing translation, leave those lines blank")


def require_sound(
    train: Sequence[Source], valid: Sequence[Source], cache: Cache, *, pairs: bool
) -> None:
    """Raise if much of a file is wrong. `pairs` says whether the sides are read as pairs."""
    if all(source.is_resumed for source in [*train, *valid]):
        return
    require_right_order([*train, *valid], cache)
    for source in [*train, *valid]:
        # A template's pairs may as well be documents and their summaries.
        if source.pairs and _holds_translations(source.pairs) and not source.is_resumed:
            require_right_order([source.pairs], cache)
            require_in_step(source.pairs)
    files = []
    for source in [*valid, *train]:
        files += [(source, path) for path in source.paths]
    for tally in quick_tallies(train, valid, cache):
        source, path = files[tally.file]
        limits = _text_limits(source)
        if pairs:
            limits |= _alignment_limits(source) | _translation_limits(source)
        if not source.is_resumed:
            _ask_if_over(limits, tally, source, str(path))


def require_in_step(source: Source) -> None:
    """Raise if many of a source's pairs are false."""
    inspection = Inspection(thorough=False)
    inspection.read([source], [])
    for section in inspection.sections():
        for tally in section.tallies():
            _ask_if_over(_alignment_limits(source), tally, source, inspection.files[tally.file])


def are_many_unrelated(source: Source, unrelated_rows: int, rows: int) -> bool:
    """Whether so many unrelated sides are a fault of this source."""
    limit = _alignment_limits(source).get("unrelated_sides")
    return limit is not None and unrelated_rows > limit.share * rows


def _text_limits(source: Source) -> dict[str, Limit]:
    limits = dict(_DAMAGE_LIMITS)
    # Markup is the very text of a document of code, and may be that of a record's field.
    if source.kind in (TEXT, TABLE, ALIGNED) and source.options.lines != "document":
        limits |= _MARKUP_LIMITS
    return limits


def _alignment_limits(source: Source) -> dict[str, Limit]:
    limits = {"slipped_alignment": _SLIP_LIMIT}
    # Questions and answers have unrelated lengths. Under names such as `src,tgt`, a table gets the
    # benefit of the doubt, since its columns are not easily put out of order.
    has_codes = all(len(name) <= _LONGEST_CODE for name in source.languages)
    if _holds_translations(source) or (source.kind == ALIGNED and has_codes and not source.role):
        limits["unrelated_sides"] = _UNRELATED_LIMIT
    return limits


def _translation_limits(source: Source) -> dict[str, Limit]:
    if _holds_translations(source):
        return {"identical_sides": _COPY_LIMIT, "one_value": _ONE_VALUE_LIMIT}
    # Corrections leave most sentences as they are, but not all of them.
    return {"identical_sides": _COPY_LIMIT._replace(share=0.95)}


def _holds_translations(source: Source) -> bool:
    """Whether it pairs real languages, and not `src,tgt` or `question,answer`."""
    languages = {identify(name) for name in source.languages}
    codes = {language.language for language in languages if language}
    return len(codes) > 1 and None not in languages and not source.role


def _ask_if_over(limits: dict[str, Limit], tally: Tally, source: Source, path: str) -> None:
    limit = limits.get(tally.key)
    if not limit:
        return
    tolerated = max(
        _FEW_ROWS, limit.share * tally.rows_searched, _NEGLIGIBLE_SHARE * tally.rows_of_language
    )
    if tally.rows_affected <= tolerated:
        return
    advice = limit.advice.format(clean=_clean_command(source, path))
    raise DataError(
        f"{tally.section}: {path} has {tally.rows_affected:,} {tally.description}, out of "
        f"{tally.rows_searched:,}; the first is line {tally.first_line}. {advice}. "
        + IF_DATA_IS_RIGHT
    )


def _clean_command(source: Source, path: str) -> str:
    """Return the command that cleans the part of `source` that has this file."""
    paths = [path]
    for part in source.parts:
        if path in map(str, part):
            paths = [str(member) for member in part]
    languages = ",".join(dict.fromkeys(source.languages))
    words = ["xlm", "clean", f"{languages}={','.join(paths)}", "--output", "cleaned"]
    if source.options.columns:
        words += ["--columns", *source.options.columns]
    if source.options.encoding:
        words += ["--encoding", source.options.encoding]
    return shell_line(words)
