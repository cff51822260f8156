"""The cheap method that a sceptic tries first: replace each word by its likeliest translation.

It is IBM model 1 with a diagonal prior, and shares no code with xlm's own lexicon.
"""

import re
from collections.abc import Sequence

import numpy as np

_WORD = re.compile(r"https?://\S+|[@#]\w+|\w+(?:['’-]\w+)*'?")
_ROUNDS = 4
_CORNER_WEIGHT = 0.02  # of a link from one sentence's start to the other's end


class Dictionary:
    def __init__(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        numbers: dict[tuple[str, str], int] = {}  # of the pairs of words that meet
        entries = []  # for each source word beside each target word, that number,
        priors = []  # how near the diagonal they are,
        choosers = []  # and which of the corpus's target words it is
        chooser = 0
        for source, target in zip(sources, targets, strict=True):
            source_words = _WORD.findall(source.lower())
            target_words = _WORD.findall(target.lower())
            for j, target_word in enumerate(target_words):
                for i, source_word in enumerate(source_words):
                    entries.append(numbers.setdefault((source_word, target_word), len(numbers)))
                    priors.append(abs(i / len(source_words) - j / len(target_words)))
                    choosers.append(chooser)
                chooser += 1

        _, rows = np.unique([source_word for source_word, _ in numbers], return_inverse=True)
        entry = np.array(entries)
        prior = _CORNER_WEIGHT ** np.array(priors)
        chooser_of = np.array(choosers)
        probabilities = np.ones(len(numbers))
        for _ in range(_ROUNDS):
            links = probabilities[entry] * prior
            links /= np.bincount(chooser_of, links)[chooser_of]
            counts = np.bincount(entry, links)
            probabilities = counts / np.bincount(rows, counts)[rows]

        word_pairs = list(numbers)
        self._best: dict[str, str] = {}
        for number in np.argsort(-probabilities, kind="stable"):
            self._best.setdefault(*word_pairs[number])

    def translate(self, line: str) -> str:
        return _WORD.sub(self._translation, line)

    def _translation(self, match: re.Match[str]) -> str:
        word = match[0]
        translation = self._best.get(word.lower(), word.lower())
        if translation == word.lower():
            return word
        return translation.capitalize() if word[0].isupper() else translation
