"""Language codes and names, and a model's languages with their token counts."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from xlm.errors import DataError, OptionError, listed

if TYPE_CHECKING:
    from langcodes import Language
    from torch import Tensor

UNDETERMINED = "und"
UNNAMED_PAIR = ("src", "tgt")
# Scripts that put no spaces between words. SA has Thai, Lao, Khmer and Myanmar, among others.
UNSPACED = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}]"
)


def language_name(written: str) -> str:
    name = written.strip().replace("-", "_")
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise DataError(f"{written!r} is not a language name. Use letters, digits and _.")
    return name


def by_code(written: str) -> "Language | None":
    """Return the language of an ISO 639 code, with any script or region: `de`, `deu_Latn`."""
    import langcodes

    is_tag = re.fullmatch(r"[a-z]{2,3}([-_]([a-z]{2}|[a-z]{4}|\d{3}))*", tag := written.lower())
    if not is_tag or tag in (UNDETERMINED, *UNNAMED_PAIR) or not langcodes.tag_is_valid(tag):
        return None
    return langcodes.Language.get(tag)


def by_name(written: str) -> "Language | None":
    """Return the language of an English name or, for a major language, of any: `Deutsch`."""
    import langcodes

    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", written))
    for name, given_in in ((written, "en"), (plain, "en"), (written, None)):
        with suppress(LookupError):
            found = langcodes.find(name, given_in)
            # `find` passes over further words, as in "German notes".
            shorter = name.rpartition(" ")[0]
            if (given_in or is_major(found)) and not (shorter and found == by_name(shorter)):
                return langcodes.Language.get(str(found))  # as its code is read: Tagalog is fil
    return None


@functools.lru_cache(maxsize=4096)
def identify(written: str) -> "Language | None":
    may_be_name = len(written.encode()) > 2
    return by_code(written) or (by_name(written.replace("_", " ")) if may_be_name else None)


def is_major(language: "Language") -> bool:
    """Whether it has a two-letter code. Of the 7,900 others, many are spelt like common words."""
    return len(language.prefer_macrolanguage().language or "") == 2 or language.language == "fil"


def likeness(first: str, second: str) -> int:
    """Return 3 for one name, 2 for one language (`de`, `German`), 1 for `pt` and `pt_BR`, or 0."""
    from langcodes.data_dicts import MACROLANGUAGES

    if first.casefold().replace("-", "_") == second.casefold().replace("-", "_"):
        return 3
    a, b = identify(first), identify(second)
    if a and b and a.prefer_macrolanguage() == b.prefer_macrolanguage():
        return 2
    if b and first.istitle() and first in b.language_name().split():
        return 1  # Tarahumara for Central Tarahumara
    if not a or not b:
        return 0
    x, y, macro = a.language or "", b.language or "", MACROLANGUAGES.get
    conflict = any(len(s - {None}) > 1 for s in ({a.script, b.script}, {a.territory, b.territory}))
    return int((x in (y, macro(y)) or y == macro(x)) and not conflict)


@dataclass(frozen=True)
class Languages:
    names: tuple[str, ...] = (UNDETERMINED,)  # in the order of the language embeddings
    pairs: tuple[tuple[str, str], ...] = ()
    counts: "Tensor | None" = None  # [languages, vocabulary]: token counts in the training text

    def find(self, written: str, flag: str) -> str:
        if (name := written.replace("-", "_")) in self._rows:
            return name
        if len(alike := [known for known in self.names if likeness(known, name) > 1]) != 1:
            raise OptionError(f"{flag} {written}: this model knows {listed(self.names)}.")
        return alike[0]

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    @functools.cached_property
    def _totals(self) -> "Tensor":
        assert self.counts is not None
        return self.counts.sum(1, keepdim=True).clamp(min=1)

    def guess(self, ids: Sequence[int], among: Sequence[str] = ()) -> str:
        """Identify the language of `ids`, with a unigram model of each one's training text."""
        among = among or self.names
        if self.counts is None or len(among) == 1:
            return among[0]
        shares = (self.counts[:, list(ids)] / self._totals)[[self._rows[name] for name in among]]
        return among[int((shares + 1e-7).log().sum(1).argmax())]

    def log_odds(self, language: str, other: str) -> "Tensor | None":
        """Return each token's log-odds of being in `language`, if both languages were counted."""
        rows = [self._rows[language], self._rows[other]]
        if self.counts is None or not self.counts[rows].any(1).all():
            return None
        smoothed = self.counts[rows] + 1
        own, others = (smoothed / smoothed.sum(1, keepdim=True)).log()
        odds: Tensor = own - others
        return odds

    def to_state(self) -> dict[str, Any]:
        return {"names": list(self.names), "pairs": [*map(list, self.pairs)], "counts": self.counts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Languages":
        counts = None if state["counts"] is None else state["counts"].clone()  # unmaps the file
        return cls(tuple(state["names"]), tuple((a, b) for a, b in state["pairs"]), counts)
