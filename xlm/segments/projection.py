"""Placing in a translation what was taken out of its source, such as tags and emoji.

The marks keep their order, so markup that was well-formed stays so.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlm.lexicon.lexicon import Lexicon
from xlm.lexicon.words import Word, folded, is_punctuation

Links = NDArray[np.float64]  # [target words, source words]

_STEM = 5  # letters; the network inflects what the lexicon offers
_CHANCE = 0.01  # the weight of a link for which nothing speaks
_DIAGONAL = 3.0  # A link across the whole sentence is e to this power less likely.
_DISPLACEMENT_COST = 0.1  # for each mark that a word moves past
_TAG = re.compile(r"<(/?)([\w:.-]+)")


class Mark(NamedTuple):
    text: str
    position: int  # how many of the source's words come before it
    space_before: bool
    space_after: bool
    clings: bool = False  # whether it stands between two words that have no space


def link_words(
    source: Sequence[Word], target: Sequence[str], lexicon: Lexicon | None, terms: Mapping[str, str]
) -> Links:
    """Weigh the source words that each target word may translate. `terms` is by `Word.key`."""
    source_places = (np.arange(len(source)) + 0.5) / len(source)
    target_places = (np.arange(len(target)) + 0.5) / len(target)
    distances = abs(target_places[:, None] - source_places)
    occurrences: dict[str, list[int]] = defaultdict(list)
    for i, word in enumerate(source):
        occurrences[word.key].append(i)

    links = np.full(distances.shape, _CHANCE)
    stems = [_stem(text) for text in target]
    for key, indices in occurrences.items():
        word = source[indices[0]]
        translations = dict(lexicon.translations_alone(word)) if lexicon else {}
        translations[terms.get(key, word.text)] = 1.0
        offered: dict[str, float] = defaultdict(float)
        for text, probability in translations.items():
            for part in text.split():
                offered[_stem(part)] += probability
        for j, stem in enumerate(stems):
            if stem in offered:
                # Shared among a word's repeats, the link would point to the middle of them all.
                nearest = indices[distances[j, indices].argmin()]
                links[j, nearest] += offered[stem]
    links *= np.exp(-_DIAGONAL * distances)
    # A word that nothing explains adds up to less than 1, and so has less of a say.
    links /= links.sum(1, keepdims=True) + _CHANCE * len(source)
    return links


def _stem(text: str) -> str:
    return folded(text.partition(" ")[0])[:_STEM]


def pair_tags(texts: Sequence[str]) -> dict[int, int]:
    """Return the index of each opening tag's closing one."""
    pairs = {}
    open_tags: dict[str, list[int]] = defaultdict(list)
    for index, text in enumerate(texts):
        tag = _TAG.match(text)
        if not tag or text.endswith("/>"):
            continue
        if not tag[1]:
            open_tags[tag[2]].append(index)
        elif open_tags[tag[2]]:
            pairs[open_tags[tag[2]].pop()] = index
    return pairs


def place_marks(marks: Sequence[Mark], links: Links) -> list[int]:
    """Return how many target words come before each mark.

    The marks cut the source into regions. Viterbi's algorithm gives each target word one, in order.
    A word fits any region within the same tags as its own, which lets `<b>red</b> car` become
    `voiture <b>rouge</b>`.
    """
    targets, sources = links.shape
    regions = np.arange(len(marks) + 1)
    enclosing = np.zeros(len(regions), int)  # the innermost opening tag, counted from 1
    for opening, closing in sorted(pair_tags([mark.text for mark in marks]).items()):
        enclosing[opening + 1 : closing + 1] = opening + 1
    own = np.searchsorted([mark.position for mark in marks], np.arange(sources), side="right")
    fits = enclosing[own, None] == enclosing  # [sources, regions]
    scores = links @ (fits - _DISPLACEMENT_COST * abs(own[:, None] - regions))  # [targets, regions]

    best = np.zeros(len(regions))  # of the words so far, if the last is in or before this region
    for j in range(targets):
        scores[j] += best
        best = np.maximum.accumulate(scores[j])
    chosen = []
    region = len(marks)
    for j in reversed(range(targets)):
        region = int(scores[j, : region + 1].argmax())
        chosen.append(region)
    return [sum(region <= index for region in chosen) for index in range(len(marks))]


def with_marks(
    words: Sequence[tuple[str, str]], marks: Sequence[Mark], places: Sequence[int]
) -> str:
    """Write the words, each given after its space, with the marks at their places."""
    pairs = pair_tags([mark.text for mark in marks])
    closing = set(pairs.values())
    text = ""
    index = 0
    for place, (space, word) in enumerate([*words, ("", "")]):
        is_after_opening = not text
        while index < len(marks) and places[index] == place:
            mark = marks[index]
            if index in closing:
                text += mark.text
            elif index in pairs:
                text += mark.text if mark.clings else space + mark.text
                space = ""
            else:
                text += " " + mark.text if mark.space_before and not is_after_opening else mark.text
                if word and not is_punctuation(word):
                    space = " " if mark.space_after else ""
            is_after_opening = index in pairs
            index += 1
        text += space + word
    return text
