"""The built-in sample: synthetic English, German and French pairs from a seeded grammar.

It shows that the tool works. Its scores say nothing about real text.
"""

import functools
import re

from xlm.sample.clauses import Clause, ClauseSampler
from xlm.sample.grammar import sentence

PAIRS = (("en", "de"), ("en", "fr"), ("de", "fr"))
PAIRS_EACH = 2500  # rows of each file: enough to learn the grammar, and quick to train on

_WORD_OR_PUNCTUATION = re.compile(r"[\w'-]+|\S")


def _clauses(count: int, seed: int) -> list[Clause]:
    sampler = ClauseSampler(seed)
    return [sampler.clause() for _ in range(count)]


def sample_pairs(languages: tuple[str, str], count: int, seed: int) -> list[tuple[str, str]]:
    """Return sentences with their translations."""
    source, target = languages
    clauses = _clauses(count, seed)
    return [(sentence(clause, source), sentence(clause, target)) for clause in clauses]


def sample_labelled(language: str, count: int, seed: int) -> list[tuple[str, str]]:
    """Return sentences, each labelled with its tense."""
    return [(sentence(clause, language), clause.tense) for clause in _clauses(count, seed)]


def sample_tagged(count: int, seed: int) -> list[list[tuple[str, str]]]:
    """Return English sentences as words with BIO tags, for their places and times."""
    sentences = []
    for clause in _clauses(count, seed):
        words = _WORD_OR_PUNCTUATION.findall(sentence(clause, "en"))
        tags = ["O"] * len(words)
        if clause.place:
            _tag_phrase(words, tags, clause.place.english, "LOC")
        if clause.time:
            _tag_phrase(words, tags, clause.time.english, "DATE")
        sentences.append(list(zip(words, tags, strict=True)))
    return sentences


def _tag_phrase(words: list[str], tags: list[str], phrase: str, kind: str) -> None:
    """Set the `tags` of the last occurrence of `phrase` in `words`, whatever its case."""
    lower_words = [word.lower() for word in words]
    phrase_words = phrase.lower().split()
    for start in reversed(range(len(words))):
        end = start + len(phrase_words)
        if lower_words[start:end] == phrase_words:
            tags[start] = f"B-{kind}"
            for index in range(start + 1, end):
                tags[index] = f"I-{kind}"
            return


@functools.cache
def sample_files() -> dict[str, str]:
    """Return the text of each parallel file, keyed by LANG,LANG=NAME."""
    files = {}
    for seed, (source, target) in enumerate(PAIRS):
        pairs = sample_pairs((source, target), PAIRS_EACH, seed)
        name = f"{source},{target}=synthetic.{source}-{target}.tsv"
        files[name] = "".join(f"{text}\t{translation}\n" for text, translation in pairs)
    return files
