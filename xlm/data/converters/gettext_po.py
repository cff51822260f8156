"""gettext's PO catalogues as pairs, through polib."""

import gettext
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xlm.data.converters.rows import Pair, one_line
from xlm.errors import DataError, require

# GNOME and KDE have translators sign their work in these entries.
_CREDITS = ("translator-credits", "translator_credits")
_CREDIT_CONTEXTS = ("NAME OF TRANSLATORS", "EMAIL OF TRANSLATORS")
# The count whose form translates `msgid_plural`. Two would give the dual of some languages.
_SEVERAL = 3


def po_pairs(path: Path, chunks: Iterator[str]) -> Iterator[Pair]:
    """Yield a pair for each message, and a second one for its plural."""
    catalogue = parse_po(path, "".join(chunks))
    header = catalogue.metadata
    source_language = language_of_locale(header.get("X-Source-Language", ""))
    target_language = language_of_locale(header.get("Language", ""))
    singular_form, plural_form = plural_forms(header.get("Plural-Forms", ""))
    for entry in catalogue:
        if entry.obsolete or is_credit(entry):
            continue
        messages = [(entry.msgid, entry.msgstr)]
        if entry.msgid_plural:
            messages = [
                (entry.msgid, entry.msgstr_plural.get(singular_form, "")),
                (entry.msgid_plural, entry.msgstr_plural.get(plural_form, "")),
            ]
        for source, target in messages:
            # Catalogues that were concatenated repeat their header, whose `msgid` is blank.
            if source.strip():
                texts = (one_line(source), one_line(target))
                yield Pair(source_language, target_language, *texts, is_confirmed=not entry.fuzzy)


def is_credit(entry: Any) -> bool:
    return entry.msgid in _CREDITS or entry.msgctxt in _CREDIT_CONTEXTS


def parse_po(path: Path, text: str) -> Any:
    polib = require("polib", f"reading {path}", "po", DataError)
    # polib would take the last letter of an unclosed string for its quotation mark.
    for number, line in enumerate(text.split("\n"), start=1):
        content = line.strip()
        if content and not content.startswith("#") and not content.endswith('"'):
            raise DataError(f"{path} is cut short or is not valid PO: see line {number}.")
    # It gets a file, since it would split a string into lines at U+2028 too.
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch) / "catalogue"
        copy.write_bytes(text.encode())
        try:
            return polib.pofile(str(copy), encoding="utf-8")
        except OSError as error:
            reason = str(error).replace(f"{copy} ", "")
            raise DataError(f"{path} is not valid PO. {reason}.") from None


def language_of_locale(written: str) -> str:
    """Drop a locale's encoding and variant: sr_RS.UTF-8@latin gives sr_RS."""
    return re.split(r"[.@]", written)[0].strip()


def plural_forms(rule: str) -> tuple[int, int]:
    """Return the numbers of the forms for one and for several. Arabic's first is for none."""
    expression = rule.partition("plural=")[2].partition(";")[0]
    try:
        form_of = gettext.c2py(expression)
        return form_of(1), form_of(_SEVERAL)
    except (ValueError, ZeroDivisionError):  # there is no rule, or a template's placeholder
        return 0, 1
