"""gettext's PO and POT, through polib. Empty messages are filled, and marked as fuzzy."""

import re
from collections.abc import Sequence
from pathlib import Path

from xlm.data.converters.gettext_po import is_credit, language_of_locale, parse_po, plural_forms
from xlm.documents.inline import Document

_COMMENT = "Machine translation by xlm"


class Catalogue(Document):
    def __init__(self, name: str, text: str) -> None:
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._catalogue = parse_po(Path(name), text.removeprefix("\ufeff"))
        header = self._catalogue.metadata
        self.languages = (
            language_of_locale(header.get("X-Source-Language", "")),
            language_of_locale(header.get("Language", "")),
        )
        self._entries = []
        self.sources = []
        for entry in self._catalogue:
            is_empty = not entry.msgstr and not any(entry.msgstr_plural.values())
            if is_empty and entry.msgid.strip() and not entry.obsolete and not is_credit(entry):
                self._entries.append(entry)
                self.sources += filter(None, [entry.msgid, entry.msgid_plural])

    def translated(self, translations: Sequence[str], direction: tuple[str, str]) -> bytes:
        header = self._catalogue.metadata
        rule = header.get("Plural-Forms", "")
        singular_form, plural_form = plural_forms(rule)
        count = re.search(r"nplurals\s*=\s*([1-6])\b", rule)
        remaining = iter(translations)
        for entry in self._entries:
            if entry.msgid_plural:
                singular = next(remaining)
                forms = range(int(count[1]) if count else 2)
                entry.msgstr_plural = dict.fromkeys(forms, next(remaining))
                if singular_form != plural_form:
                    entry.msgstr_plural[singular_form] = singular
            else:
                entry.msgstr = next(remaining)
            entry.fuzzy = True
            entry.tcomment = "\n".join(filter(None, [entry.tcomment, _COMMENT]))

        header["Content-Type"] = "text/plain; charset=UTF-8"
        if not self.languages[1]:
            header["Language"] = direction[1]
        return str(self._catalogue).replace("\n", self._newline).encode()
