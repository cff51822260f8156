"""Splitting a sentence into the words that a lexicon lists, and their letter case."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex

from xlm.data.languages import UNSPACED

_LETTER = rf"[\w--{UNSPACED}]"
_WORD_KINDS = (
    r"(?:https?://|www\.)\S*[\w/]",
    r"\w[\w.+-]{0,63}@\w[\w.-]*\.\w+",
    rf"[@#]{_LETTER}+",
    r"\d+(?:[.,:]\d+)+",
    # In many orthographies the apostrophe is a letter, and may begin or end a word.
    rf"['‘’]?{_LETTER}+(?:['’-]{_LETTER}+)*['’]?",
    r"\L<pieces>\p{M}*",
    # An ellipsis or an emoticon would otherwise be several marks that are hard to keep count of.
    r"[^\w\s@#]{3,}|[.!?-]{2}",
    r"\X",
)
_BEGINS_UNSPACED = regex.compile(UNSPACED)
_BEGINS_WORD = regex.compile(r"[@#'‘’]?\w")
_CODE_CHARACTER = regex.compile(r"[\d/_@.]")
_FIRST_LETTER = regex.compile(r"(?<=^[^\w@#]*)\w")
_SENTENCE_ENDS = frozenset(".!?:。！？：؟।።")
_APOSTROPHES = ("'", "‘", "’")

# A word's shape tells whether it is likely to be copied, if it has never been seen.
CODE = "code"  # a number, a link or punctuation
NAME = "name"  # capitalised within a sentence
OPENING = "opening"  # capitalised at a sentence's start
PLAIN = "plain"


class Word(NamedTuple):
    text: str
    is_spaced: bool  # whether it follows a space, or begins the line
    is_initial: bool  # whether it is the first word of its sentence
    is_punctuation: bool
    key: str  # under which a lexicon lists it: in lower case, and punctuation with its space

    @property
    def shape(self) -> str:
        if not self.text.lstrip("'‘’")[:1].isalpha() or _CODE_CHARACTER.search(self.text):
            return CODE
        if not self.text[0].isupper():
            return PLAIN
        return OPENING if self.is_initial else NAME


class WordSplitter:
    """A punctuation mark is a word. In a script without spaces, so is each of the `pieces`."""

    def __init__(self, pieces: Sequence[str] = ()) -> None:
        pattern = rf"(\s*)({'|'.join(_WORD_KINDS)})"
        # An empty list would match everywhere, while a space never begins a word.
        self._pattern = regex.compile(pattern, regex.V1, pieces=[" ", *pieces])

    def __call__(self, line: str) -> list[Word]:
        words: list[Word] = []
        is_initial = True
        for space, text in _without_quotes(self._pattern.findall(line.strip())):
            is_spaced = bool(space) or not words
            is_mark = is_punctuation(text)
            key = folded(text)
            if is_mark:
                key = " " + text if is_spaced else text
            words.append(Word(text, is_spaced, is_initial, is_mark, key))
            if not is_mark:
                is_initial = False
            elif text[-1] in _SENTENCE_ENDS:
                is_initial = True
        return words


def _without_quotes(words: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Split off the apostrophes that come in pairs. Each word is given after its spaces."""
    opening = None
    quoted = []
    for index, (_, text) in enumerate(words):
        if opening is None and len(text) > 1 and text.startswith(_APOSTROPHES):
            opening = index
        if opening is not None and text.endswith(_APOSTROPHES):
            quoted.append((opening, index))
            opening = None
    for first, last in reversed(quoted):
        space, text = words[last]
        if len(text) > 1:
            words[last : last + 1] = [(space, text[:-1]), ("", text[-1])]
        space, text = words[first]
        words[first : first + 1] = [(space, text[0]), ("", text[1:])]
    return [(space, text) for space, text in words if text]


def folded(text: str) -> str:
    """Return a word in lower case, with one kind of apostrophe."""
    # Python would turn the Turkish İ into two characters.
    return text.replace("İ", "i").replace("’", "'").replace("‘", "'").lower()


def is_punctuation(text: str) -> bool:
    """Whether a text begins with something other than a word."""
    return not _BEGINS_WORD.match(text)


def is_opener(words: Sequence[Word], position: int) -> bool:
    """Whether it is a mark that the next word clings to, as an opening bracket or a slash is."""
    mark = words[position]
    if not mark.is_punctuation or position + 1 == len(words):
        return False
    following = words[position + 1]
    if following.is_spaced or following.is_punctuation:
        return False
    # In Chinese, no mark has a space after it.
    if unicodedata.east_asian_width(mark.text[0]) in ("F", "W") or is_unspaced(following.text):
        return unicodedata.category(mark.text[0]) in ("Ps", "Pi")
    return True


def is_unspaced(text: str) -> bool:
    """Whether a text begins in a script that has no spaces between its words."""
    return bool(_BEGINS_UNSPACED.match(text))


def capitalised(text: str) -> str:
    """Capitalise the first letter, which may follow a space or a quote, and leave the others."""
    return _FIRST_LETTER.sub(lambda letter: letter[0].title(), text, count=1)


def without_marks(text: str) -> str:
    """Drop the accents and tone marks, on which writers of small languages seldom agree."""
    letters = unicodedata.normalize("NFD", text)
    return "".join(letter for letter in letters if not unicodedata.combining(letter)) or text


def usual_forms(sentences: Iterable[Sequence[Word]]) -> dict[str, str]:
    """Return how each key is mostly written, where no sentence's start makes it a capital."""
    counts: Counter[tuple[str, str]] = Counter()
    for words in sentences:
        for word in words:
            if not (word.is_initial and word.text[0].isupper()):
                counts[word.key, word.text] += 1
    forms: dict[str, str] = {}
    for (key, form), _ in counts.most_common():
        forms.setdefault(key, form)
    return forms
