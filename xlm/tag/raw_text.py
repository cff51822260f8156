"""Splitting raw text into words, as a tagger's training words were split.

Treebanks and corpora of names disagree: one has `well-known` and `don't`, another `well - known`
and `do n't`. A run notes its corpus's habits as shapes, in which `a` stands for letters.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable

import regex

from xlm.data.languages import UNSPACED
from xlm.data.tagged.offsets import find_words
from xlm.lexicon.words import is_unspaced
from xlm.segments.passage import Range, sentence_ranges
from xlm.segments.verbatim import ADDRESS, HANDLE, HASHTAG, LINK, find_spans

# The other shapes are a mark within, before or after a word, as in `a-a`, `'a` and `a,`, and a
# clitic that is split off, as in `a+n't` and `l'+a`.
_ABBREVIATIONS = "a.a."
_UNSPACED_WORDS = "字字"  # of several characters
_NUMBERS = "0.0"  # Every corpus has it, so that its shapes are never empty.
_USUAL_JOINERS = ("a-a", "a'a")
_USUAL_SHAPES = (*_USUAL_JOINERS, _ABBREVIATIONS)

_WITHIN = regex.compile(r"(?<=\w)[^\w\s](?=\w)")
_SUFFIX = regex.compile(r"'\p{L}{1,2}|n't")
_PREFIX = regex.compile(r"\p{L}{1,2}'|qu'")
_INITIALS = regex.compile(r"(?<![\w.])(?:\p{L}\.){2,}")
_UNSPACED_RUN = regex.compile(rf"(?:{UNSPACED}\p{{M}}*)+")
_FEWEST_EXAMPLES = 2
_LONGEST_UNSPACED_WORD = 12  # characters


def word_shapes(words: Iterable[str]) -> tuple[str, ...]:
    """Return the shapes of a corpus's words."""
    counts = Counter(word.replace("’", "'").lower() for word in words if word)
    alone: Counter[str] = Counter()
    joined: Counter[str] = Counter()
    for word, count in counts.items():
        if not regex.search(r"\w", word):
            alone[word[0]] += count
            continue
        for mark in _WITHIN.findall(word):
            joined[f"a{mark}a"] += count
        if _SUFFIX.fullmatch(word) or _PREFIX.fullmatch(word):
            continue
        if regex.match(r"\W", word):
            joined[f"{word[0]}a"] += count
        if regex.search(r"\W$", word):
            joined[f"a{word[-1]}"] += count

    shapes = {_NUMBERS, *_clitics(counts)}
    for shape in {*joined, *_USUAL_JOINERS}:
        # A hyphen that stands alone is mostly a dash, and an apostrophe a quotation mark.
        weight = 2 if shape in _USUAL_JOINERS else 1
        is_common = joined[shape] >= _FEWEST_EXAMPLES or shape in _USUAL_JOINERS
        if is_common and weight * joined[shape] >= alone[shape.strip("a")]:
            shapes.add(shape)
    if joined["a."]:
        shapes.add(_ABBREVIATIONS)
    unspaced = {word: count for word, count in counts.items() if is_unspaced(word)}
    longer = sum(count for word, count in unspaced.items() if len(find_words(word)) > 1)
    if 10 * longer > sum(unspaced.values()):
        shapes.add(_UNSPACED_WORDS)
    return tuple(sorted(shapes))


def _clitics(counts: Counter[str]) -> list[str]:
    clitics = []
    with_apostrophe = [word for word in counts if "'" in word]
    for clitic in with_apostrophe:
        if _SUFFIX.fullmatch(clitic):
            shape = f"a+{clitic}"
            hosts = [word for word in with_apostrophe if word.endswith(clitic)]
        elif _PREFIX.fullmatch(clitic):
            shape = f"{clitic}+a"
            hosts = [word for word in with_apostrophe if word.startswith(clitic)]
        else:
            continue
        if counts[clitic] >= max(_FEWEST_EXAMPLES, sum(counts[word] for word in hosts) / 2):
            clitics.append(shape)
    return clitics


class RawTextSplitter:
    def __init__(self, shapes: Collection[str], language: str, pieces: Collection[str]) -> None:
        """`pieces` are the tokens of training, which stand in for unspaced words."""
        self._shapes = set(shapes or _USUAL_SHAPES)
        self._language = language
        self._pieces = set(pieces) if _UNSPACED_WORDS in self._shapes else set()
        # An empty list would match everywhere.
        self._clitic = regex.compile(
            r"(?i)(?<=\w)\L<suffixes>(?![\w'])|(?<![\w'])\L<prefixes>(?=\w)",
            suffixes=["\0", *(shape[2:] for shape in shapes if regex.match(r"a\+.*'", shape))],
            prefixes=["\0", *(shape[:-2] for shape in shapes if shape.endswith("'+a"))],
        )

    def __call__(self, text: str) -> list[Range]:
        """Return each word's start and end."""
        text = text.replace("’", "'")
        atoms = find_words(text)
        cuts = {place for atom in atoms for place in atom}
        for atom in atoms:
            cuts -= self._joins(text, atom)
        for match in self._clitic.finditer(text):
            cuts -= set(range(*match.span()))
            cuts |= set(match.span())
        for start, end in self._whole_words(text):
            cuts -= set(range(start + 1, end))

        words: list[Range] = []
        for start, end in atoms:
            if words and words[-1][1] == start and start not in cuts:
                start, _ = words.pop()
            words.append((start, end))
        return [part for word in words for part in _cut(word, cuts)]

    def _joins(self, text: str, atom: Range) -> set[int]:
        """Return the edges of a mark at which it stays with its neighbours."""
        start, end = atom
        mark = text[start:end]
        if regex.match(r"\w", mark):
            return set()
        before = text[start - 1 : start] if start else ""
        after = text[end : end + 1]
        follows_word = bool(regex.match(r"\w", before)) and not is_unspaced(before)
        precedes_word = bool(regex.match(r"\w", after)) and not is_unspaced(after)
        if follows_word and precedes_word:
            is_time = mark in ":/" and before.isdecimal() and after.isdecimal()
            return {start, end} if is_time or f"a{mark}a" in self._shapes else set()
        joins = set()
        if before == mark or (before.strip() and not precedes_word and f"a{mark}" in self._shapes):
            joins.add(start)
        if precedes_word and f"{mark}a" in self._shapes:
            joins.add(end)
        return joins

    def _whole_words(self, text: str) -> list[Range]:
        kinds = (LINK, ADDRESS, HANDLE, HASHTAG)
        words = [(span.start, span.end) for span in find_spans(text) if span.kind in kinds]
        # In text that is split already, a clitic stands alone.
        for chunk in regex.finditer(r"\S+", text):
            if _SUFFIX.fullmatch(chunk[0]) or _PREFIX.fullmatch(chunk[0]):
                words.append(chunk.span())
        if _ABBREVIATIONS in self._shapes:
            words += [match.span() for match in _INITIALS.finditer(text)]
            for start, end in sentence_ranges(text, self._language):
                # Within a sentence, a dot before a space is an abbreviation's.
                dotted = regex.compile(r"\b\p{L}{1,5}\.(?=\s+\w)").finditer(text, start, end)
                words += [match.span() for match in dotted]
        if self._pieces:
            for run in _UNSPACED_RUN.finditer(text):
                words += self._longest_pieces(text, *run.span())
        return words

    def _longest_pieces(self, text: str, start: int, end: int) -> list[Range]:
        words = []
        while start < end:
            stop = min(end, start + _LONGEST_UNSPACED_WORD)
            while stop > start + 1 and text[start:stop] not in self._pieces:
                stop -= 1
            words.append((start, stop))
            start = stop
        return words


def _cut(word: Range, cuts: Collection[int]) -> list[Range]:
    start, end = word
    places = [start, *(place for place in range(start + 1, end) if place in cuts), end]
    return list(itertools.pairwise(places))
