"""Telling a user's dictionary from sentence pairs."""

import dataclasses
from collections.abc import Sequence

from xlm.data.formats import Source
from xlm.data.reader import read_source

DICTIONARY = "dictionary"  # a `Source.role`, which checkpoints hash

_LONGEST_ENTRY = 3  # in words; a longer pair is a sentence
_ENTRY_SHARE = 0.8  # of a dictionary's rows; the rest may be idioms and examples
_SENTENCE_ENDS = tuple(".!?。！？")


def is_entry(sides: Sequence[str]) -> bool:
    """Whether a pair is a dictionary's entry: a word, and a word or a short phrase."""
    lengths = [len(side.split()) for side in sides]
    return min(lengths) == 1 and max(lengths) <= _LONGEST_ENTRY


def with_dictionaries_marked(sources: Sequence[Source]) -> list[Source]:
    """Give the role of a dictionary to each list of words that stands beside sentence pairs."""
    pair_sources = [source for source in sources if source.parallel_sides and not source.role]
    if len(pair_sources) < 2:
        return list(sources)
    word_lists = [source for source in pair_sources if _lists_words(source)]
    with_sentences = [set(source.languages) for source in pair_sources if source not in word_lists]
    marked = []
    for source in sources:
        if source in word_lists and any(set(source.languages) <= each for each in with_sentences):
            source = dataclasses.replace(source, role=DICTIONARY)
        marked.append(source)
    return marked


def _lists_words(source: Source) -> bool:
    first_block = next(read_source(source))
    rows = [row for row in zip(*first_block.sides, strict=True) if all(row)]
    entries = 0
    for row in rows:
        # A short sentence in a script without spaces would pass for a word, but for its full stop.
        if is_entry(row) and not all(side.endswith(_SENTENCE_ENDS) for side in row):
            entries += 1
    return bool(rows) and entries >= _ENTRY_SHARE * len(rows)
