"""Language codes and names, and a model's languages with their token counts."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import langcodes
from langcodes import Language
from langcodes.data_dicts import MACROLANGUAGES

from xlm.errors import DataError, OptionError, listed

if TYPE_CHECKING:  # commands that only read files start without torch
    from torch import Tensor

UNDETERMINED = "und"
UNNAMED_PAIR = ("src", "tgt")
# Scripts that put no spaces between words. SA has Thai, Lao, Khmer and Myanmar, among others.
UNSPACED = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}]"
)
# A language's code, and then any of a country, a script and a numbered region.
_TAG = re.compile(r"[a-z]{2,3}([-_]([a-z]{2}|[a-z]{4}|\d{3}))*")
# The probability of a token that a language's text lacks, so that one cannot rule it out.
_UNSEEN_TOKEN_PROBABILITY = 1e-7


def language_name(written: str) -> str:
    """Return the name that a user's language has in a run: `pt-BR` is `pt_BR`."""
    name = written.strip().replace("-", "_")
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise DataError(f"{written!r} is not a language name. Use letters, digits and _.")
    return name


def by_code(written: str) -> Language | None:
    """Return the language of an ISO 639 code, with any script or region: `de`, `deu_Latn`."""
    tag = written.lower()
    if not _TAG.fullmatch(tag) or tag == UNDETERMINED or tag in UNNAMED_PAIR:
        return None
    return Language.get(tag) if langcodes.tag_is_valid(tag) else None


def by_name(written: str) -> Language | None:
    """Return the language of an English name or, for a major language, of any: `Deutsch`."""
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", written))
    for name, language_of_name in ((written, "en"), (unaccented, "en"), (written, None)):
        try:
            language = langcodes.find(name, language_of_name)
        except LookupError:
            continue
        if language_of_name is None and not is_major(language):
            continue
        # `find` ignores further words, but "German notes" is no language.
        without_last_word = name.rpartition(" ")[0]
        if without_last_word and language == by_name(without_last_word):
            continue
        # Going through the code makes Tagalog `fil`, as `by_code` does with `tl`.
        return Language.get(str(language))
    return None


@functools.lru_cache(maxsize=4096)
def identify(written: str) -> Language | None:
    """Return the language of a code or of a name."""
    language = by_code(written)
    # Two ASCII letters are a code or nothing.
    if not language and len(written.encode()) > 2:
        language = by_name(written.replace("_", " "))
    return language


def is_major(language: Language) -> bool:
    """Whether it has a two-letter code. Of the 7,900 others, many are spelt like common words."""
    code = language.prefer_macrolanguage().language or ""
    return len(code) == 2 or language.language == "fil"


class Likeness(IntEnum):
    """How closely two names of languages agree."""

    NONE = 0
    RELATED = 1  # pt and pt_BR
    SAME_LANGUAGE = 2  # de and German
    SAME_NAME = 3


def likeness(first_name: str, second_name: str) -> Likeness:
    if first_name.casefold().replace("-", "_") == second_name.casefold().replace("-", "_"):
        return Likeness.SAME_NAME
    first = identify(first_name)
    second = identify(second_name)
    if not second:
        return Likeness.NONE
    if first and first.prefer_macrolanguage() == second.prefer_macrolanguage():
        return Likeness.SAME_LANGUAGE
    # Such as Tarahumara, for Central Tarahumara.
    if first_name.istitle() and first_name in second.language_name().split():
        return Likeness.RELATED
    if first and _one_includes_the_other(first, second):
        return Likeness.RELATED
    return Likeness.NONE


def _one_includes_the_other(first: Language, second: Language) -> bool:
    if first.script and second.script and first.script != second.script:
        return False
    if first.territory and second.territory and first.territory != second.territory:
        return False
    first_code = first.language or ""
    second_code = second.language or ""
    return (
        first_code == second_code
        or MACROLANGUAGES.get(first_code) == second_code
        or MACROLANGUAGES.get(second_code) == first_code
    )


@dataclass(frozen=True)
class Languages:
    """The languages that a model knows."""

    names: tuple[str, ...] = (UNDETERMINED,)  # in the order of the language embeddings
    pairs: tuple[tuple[str, str], ...] = ()
    counts: "Tensor | None" = None  # [languages, vocabulary]: token counts in the training text

    def find(self, written: str, flag: str) -> str:
        """Return the model's name for the language that a user gave to `flag`."""
        name = written.replace("-", "_")
        if name in self._rows:
            return name
        alike = [known for known in self.names if likeness(known, name) >= Likeness.SAME_LANGUAGE]
        if len(alike) != 1:
            raise OptionError(f"{flag} {written}: this model knows {listed(self.names)}.")
        return alike[0]

    def nearest(self, written: str) -> str | None:
        """Return the model's language that a file or a client may mean: `de` for `de-AT`."""
        name = max(self.names, key=lambda known: likeness(known, written))
        return name if written and likeness(name, written) else None

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    @functools.cached_property
    def _totals(self) -> "Tensor":
        assert self.counts is not None
        return self.counts.sum(1, keepdim=True).clamp(min=1)

    def guess(self, ids: Sequence[int], among: Sequence[str] = ()) -> str:
        """Identify the language of `ids`, with a unigram model of each one's training text."""
        log_likelihoods = self.log_likelihoods(ids, among)
        return max(log_likelihoods, key=log_likelihoods.__getitem__)

    def log_likelihoods(self, ids: Sequence[int], among: Sequence[str] = ()) -> dict[str, float]:
        among = among or self.names
        if self.counts is None or len(among) == 1:
            return dict.fromkeys(among, 0.0)
        # Picking the tokens before the languages avoids copying whole rows of counts.
        probabilities = self.counts[:, list(ids)] / self._totals  # [languages, ids]
        rows = [self._rows[name] for name in among]
        sums = (probabilities[rows] + _UNSEEN_TOKEN_PROBABILITY).log().sum(1)
        return dict(zip(among, sums.tolist(), strict=True))

    def counts_of(self, language: str, vocab_size: int) -> list[int]:
        """Return how often a language's training text has each token."""
        counts = [] if self.counts is None else self.counts[self._rows[language]].tolist()
        return counts + [0] * (vocab_size - len(counts))

    def log_odds(self, language: str, other: str) -> "Tensor | None":
        """Return each token's log-odds of being in `language`, if both languages were counted."""
        rows = [self._rows[language], self._rows[other]]
        if self.counts is None or not self.counts[rows].any(1).all():
            return None
        smoothed = self.counts[rows] + 1  # [2, vocabulary]
        log_probabilities = (smoothed / smoothed.sum(1, keepdim=True)).log()
        return log_probabilities[0] - log_probabilities[1]

    def to_state(self) -> dict[str, Any]:
        pairs = [list(pair) for pair in self.pairs]
        return {"names": list(self.names), "pairs": pairs, "counts": self.counts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Languages":
        counts = state["counts"]
        if counts is not None:
            counts = counts.clone()  # so that the checkpoint's file need not stay mapped
        pairs = tuple((first, second) for first, second in state["pairs"])
        return cls(tuple(state["names"]), pairs, counts)
