"""Tokenizer statistics on a text: fertility, unknown and byte-fallback rates, and overlap."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from xlm.data.blocks import Block
from xlm.data.dataset import encode_rows
from xlm.data.formats import Source
from xlm.data.reader import read_source
from xlm.text.tokenizer import Tokenizer


class _Usage:
    """Counts the words and the tokens of one language's text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._token_counts = np.zeros(len(tokenizer), np.int64)
        self._words = 0

    def add(self, texts: Sequence[str], block: Block) -> None:
        ids, _ = encode_rows(self._tokenizer, texts, block)
        self._token_counts += np.bincount(ids, minlength=len(self._tokenizer))
        self._token_counts[self._tokenizer.eos_id] = 0  # It ends each line, and is not its text.
        self._words += len(" ".join(texts).split())

    def types(self) -> set[int]:
        """Return the ids that occur, other than <unk>."""
        return set(np.flatnonzero(self._token_counts).tolist()) - {self._tokenizer.unk_id}

    def scores(self) -> dict[str, float]:
        tokens = int(self._token_counts.sum())
        unknown, *byte_counts = self._token_counts[self._tokenizer.fallback_ids].tolist()
        divisor = max(1, tokens)  # The text may be empty.
        return {
            "words": self._words,
            "tokens": tokens,
            "types": len(self.types()),
            "tokens_per_word": divisor / max(1, self._words),
            "unknown_rate": unknown / divisor,
            "byte_fallback_rate": sum(byte_counts) / divisor,
        }


def usage_by_language(tokenizer: Tokenizer, sources: Sequence[Source]) -> dict[str, Any]:
    """Return scores named vocab/LANG/METRIC, and vocab/LANG-LANG/overlap per language pair."""
    usages: dict[str, _Usage] = {}
    for source in sources:
        for block in read_source(source):
            for language, texts in zip(source.languages, block.sides, strict=True):
                if language not in usages:
                    usages[language] = _Usage(tokenizer)
                usages[language].add(texts, block)

    scores = {}
    types = {}
    for language, usage in usages.items():
        types[language] = usage.types()
        for metric, value in usage.scores().items():
            scores[f"vocab/{language}/{metric}"] = value
    # The overlap is the Jaccard index: the types that both use, among those that either uses.
    for first, second in itertools.combinations(usages, 2):
        shared = types[first] & types[second]
        either = types[first] | types[second]
        scores[f"vocab/{first}-{second}/overlap"] = len(shared) / max(1, len(either))
    return scores
