"""A template's `shorten`: what the model writes in place of a target's long, formulaic strings."""

import re
from collections.abc import Iterable, Mapping

NAME = "{name}"  # in both forms, it stands for the same run of letters, digits and _
_ESCAPE = "\\"  # before a short form that the target itself has, and that must stay as it is


def shortened(text: str, short_forms: Mapping[str, str]) -> str:
    escapes = {short: _ESCAPE + short for short in short_forms.values()}
    result = _replaced(text, escapes | dict(short_forms))
    if expanded(result, short_forms) == text:
        return result
    # A short form has run into its neighbour, so the text stays long.
    return _replaced(text, escapes)


def expanded(text: str, short_forms: Mapping[str, str]) -> str:
    """Undo `shortened`."""
    replacements = {}
    for long, short in short_forms.items():
        replacements[short] = long
        replacements[_ESCAPE + short] = short
    return _replaced(text, replacements)


def fault_in(short_forms: Mapping[str, str]) -> str | None:
    if len(set(short_forms.values())) < len(short_forms):
        return "no two texts can be shortened alike"
    for long, short in short_forms.items():
        if (long.count(NAME), short.count(NAME)) not in ((0, 0), (1, 1)) or NAME in (long, short):
            return f"{NAME} must stand once, beside other text, in both {long!r} and {short!r}"
    return None


def _replaced(text: str, replacements: Mapping[str, str]) -> str:
    """Replace in one pass, so that one replacement's result is never replaced again."""
    if not replacements:
        return text
    forms = _in_order_of_trial(replacements)
    # Each form has one group, whose number tells which has matched.
    patterns = []
    for form in forms:
        before, name, after = form.partition(NAME)
        group = r"(\w+)" if name else "()"
        patterns.append(re.escape(before) + group + re.escape(after))

    def replacement(match: re.Match[str]) -> str:
        assert match.lastindex is not None
        return replacements[forms[match.lastindex - 1]].replace(NAME, match[match.lastindex])

    return re.sub("|".join(patterns), replacement, text)


def _in_order_of_trial(forms: Iterable[str]) -> list[str]:
    """Of the forms that begin at one place, that with a name wins, and then the longest."""
    return sorted(forms, key=lambda form: (NAME in form, len(form)), reverse=True)
