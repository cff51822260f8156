"""The built-in sample: synthetic English, German and French pairs from a seeded grammar.

It shows that the tool works. Its scores say nothing about real text.
"""

import json
from pathlib import Path

from xlm.sample.grammar import sentence
from xlm.sample.meaning import Imagination
from xlm.sample.tables import sample_tables

PAIRS = (("en", "de"), ("en", "fr"), ("de", "fr"))
PAIRS_EACH = 2500
_IN_ENGLISH = {"labels": "synthetic.tenses.tsv", "tables": "synthetic.tables.jsonl"}


def sample_pairs(languages: tuple[str, str], count: int, seed: int) -> list[tuple[str, str]]:
    imagination = Imagination(seed)
    clauses = (imagination.clause() for _ in range(count))
    return [(sentence(clause, languages[0]), sentence(clause, languages[1])) for clause in clauses]


def sample_labelled(language: str, count: int, seed: int) -> list[tuple[str, str]]:
    """Sentences with their tense."""
    imagination = Imagination(seed)
    clauses = (imagination.clause() for _ in range(count))
    return [(sentence(clause, language), clause.tense) for clause in clauses]


def sample_files(kind: str = "pairs") -> dict[str, str]:
    """The content of each file, by name. The `kind` is pairs, labels or tables."""
    if kind == "tables":
        tables = sample_tables(PAIRS_EACH, len(PAIRS))
        return {_IN_ENGLISH[kind]: "".join(json.dumps(table) + "\n" for table in tables)}
    if kind == "labels":
        rows = [("text", "label"), *sample_labelled("en", PAIRS_EACH, len(PAIRS))]
        return {_IN_ENGLISH[kind]: "".join(f"{text}\t{label}\n" for text, label in rows)}
    return {
        f"synthetic.{'-'.join(pair)}.tsv": "".join(
            f"{first}\t{second}\n" for first, second in sample_pairs(pair, PAIRS_EACH, seed)
        )
        for seed, pair in enumerate(PAIRS)
    }


def sample_specs(folder: Path, kind: str = "pairs") -> list[str]:
    """What `--train` would say for the files of `sample_files` in `folder`."""
    if kind in _IN_ENGLISH:
        return [f"en={folder / _IN_ENGLISH[kind]}"]
    return [f"{a},{b}={folder / f'synthetic.{a}-{b}.tsv'}" for a, b in PAIRS]
