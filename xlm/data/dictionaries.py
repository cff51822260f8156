"""Telling a user's dictionary from sentence pairs."""

import dataclasses
from collections.abc import Sequence

from xlm.data.formats import Source
from xlm.data.reader import read_source

DICTIONARY = "dictionary"  # a `Source.role`, which checkpoints hash

_LONGEST_ENTRY = 3  # in words; a longer pair is a sentence
_ENTRY_SHARE = 0.8  # of a dictionary's rows; the rest may be idioms and examples
_LARGEST_DICTIONARY = 20e6  # bytes; looking into a larger file would take a pass over it
_SENTENCE_ENDS = tuple(".!?。！？")


def is_entry(sides: Sequence[str]) -> bool:
    """Whether a pair is a dictionary's entry: a word, and a word or a short phrase."""
    lengths = [len(side.split()) for side in sides]
    return min(lengths) == 1 and max(lengths) <= _LONGEST_ENTRY


def with_dictionaries_marked(sources: Sequence[Source]) -> list[Source]:
    """Give the role of a dictionary to each list of words that stands beside sentence pairs."""
    pair_sources = [source for source in sources if source.parallel_sides and not source.role]
    if sum(len(source.parts) for source in pair_sources) < 2:
        return list(sources)
    # Files of the same languages are parts of one source, and each is judged by itself.
    word_lists = set()
    with_sentences = []
    for source in pair_sources:
        for part in source.parts:
            if _lists_words(dataclasses.replace(source, parts=(part,))):
                word_lists.add(part)
            else:
                with_sentences.append(set(source.languages))

    marked = []
    for source in sources:
        lists = tuple(part for part in source.parts if part in word_lists)
        has_sentences = any(languages.issuperset(source.languages) for languages in with_sentences)
        if source not in pair_sources or not lists or not has_sentences:
            marked.append(source)
            continue
        others = tuple(part for part in source.parts if part not in word_lists)
        if others:
            marked.append(dataclasses.replace(source, parts=others))
        marked.append(dataclasses.replace(source, parts=lists, role=DICTIONARY))
    return marked


def _lists_words(source: Source) -> bool:
    if any(path.stat().st_size > _LARGEST_DICTIONARY for path in source.paths):
        return False
    first_block = next(read_source(source))
    rows = [row for row in zip(*first_block.sides, strict=True) if all(row)]
    entries = 0
    for row in rows:
        # A short sentence in a script without spaces would pass for a word, but for its full stop.
        if is_entry(row) and not all(side.endswith(_SENTENCE_ENDS) for side in row):
            entries += 1
    return bool(rows) and entries >= _ENTRY_SHARE * len(rows)
