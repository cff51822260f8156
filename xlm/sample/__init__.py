"""The built-in sample: synthetic English, German and French pairs from a seeded grammar.

It shows that the tool works. Its scores say nothing about real text.
"""

import functools
import re

from xlm.sample.grammar import Imagination, sentence

PAIRS = (("en", "de"), ("en", "fr"), ("de", "fr"))
PAIRS_EACH = 2500


def sample_pairs(languages: tuple[str, str], count: int, seed: int) -> list[tuple[str, str]]:
    imagination = Imagination(seed)
    clauses = (imagination.clause() for _ in range(count))
    return [(sentence(clause, languages[0]), sentence(clause, languages[1])) for clause in clauses]


def sample_labelled(language: str, count: int, seed: int) -> list[tuple[str, str]]:
    """Return sentences, each labelled with its tense."""
    imagination = Imagination(seed)
    clauses = (imagination.clause() for _ in range(count))
    return [(sentence(clause, language), clause.tense) for clause in clauses]


def sample_tagged(count: int, seed: int) -> list[list[tuple[str, str]]]:
    """Return English sentences as words with BIO tags, for their places and times."""
    imagination, tagged = Imagination(seed), []
    for clause in (imagination.clause() for _ in range(count)):
        words = re.findall(r"[\w'-]+|\S", sentence(clause, "en"))
        tags, folded = ["O"] * len(words), [word.lower() for word in words]
        for kind, phrase in (("LOC", clause.place), ("DATE", clause.time)):
            if part := phrase and phrase[0].lower().split():
                start = max(n for n in range(len(words)) if folded[n : n + len(part)] == part)
                tags[start : start + len(part)] = [f"B-{kind}"] + [f"I-{kind}"] * (len(part) - 1)
        tagged.append(list(zip(words, tags, strict=True)))
    return tagged


@functools.cache
def sample_files() -> dict[str, str]:
    """Return the text of each parallel file, keyed by LANG,LANG=NAME."""
    return {
        f"{a},{b}=synthetic.{a}-{b}.tsv": "".join(
            f"{first}\t{second}\n" for first, second in sample_pairs((a, b), PAIRS_EACH, seed)
        )
        for seed, (a, b) in enumerate(PAIRS)
    }
