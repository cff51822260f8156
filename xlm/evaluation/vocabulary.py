"""Tokenizer statistics on a text: fertility, unknown and byte-fallback rates, and overlap."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from xlm.data.dataset import encode_rows
from xlm.data.reader import read_source
from xlm.data.sources import Source
from xlm.text.tokenizer import Tokenizer


def usage_by_language(tokenizer: Tokenizer, sources: Sequence[Source]) -> dict[str, Any]:
    """Return scores named vocab/LANG/METRIC, and vocab/LANG-LANG/overlap per language pair."""
    counts: dict[str, np.ndarray] = {}
    words: Counter[str] = Counter()
    for source in sources:
        for block in read_source(source):
            for language, texts in zip(source.languages, block.sides, strict=True):
                ids, _ = encode_rows(tokenizer, texts, block)
                counts[language] = counts.get(language, 0) + np.bincount(ids, None, len(tokenizer))
                words[language] += len(" ".join(texts).split())
    scores: dict[str, Any] = {}
    used = {}
    for language, count in counts.items():
        count[tokenizer.eos_id] = 0
        tokens = max(1, int(count.sum()))
        unknown, *byte_counts = count[tokenizer.fallback_ids].tolist()
        used[language] = set(count.nonzero()[0].tolist()) - {tokenizer.unk_id}
        stats = {
            "words": words[language],
            "tokens": int(count.sum()),
            "types": len(used[language]),
            "tokens_per_word": tokens / max(1, words[language]),
            "unknown_rate": unknown / tokens,
            "byte_fallback_rate": sum(byte_counts) / tokens,
        }
        scores |= {f"vocab/{language}/{name}": value for name, value in stats.items()}
    for a, b in itertools.combinations(used, 2):
        scores[f"vocab/{a}-{b}/overlap"] = len(used[a] & used[b]) / max(1, len(used[a] | used[b]))
    return scores
