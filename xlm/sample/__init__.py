"""The built-in sample: synthetic English, German and French pairs from a seeded grammar.

It shows that the tool works. Its scores say nothing about real text.
"""

from pathlib import Path

from xlm.sample.grammar import sentence
from xlm.sample.meaning import Imagination

PAIRS = (("en", "de"), ("en", "fr"), ("de", "fr"))
PAIRS_EACH = 2500
_LABELLED = "synthetic.tenses.tsv"


def sample_pairs(languages: tuple[str, str], count: int, seed: int) -> list[tuple[str, str]]:
    imagination = Imagination(seed)
    clauses = (imagination.clause() for _ in range(count))
    return [(sentence(clause, languages[0]), sentence(clause, languages[1])) for clause in clauses]


def sample_labelled(language: str, count: int, seed: int) -> list[tuple[str, str]]:
    """Sentences with their tense."""
    imagination = Imagination(seed)
    clauses = (imagination.clause() for _ in range(count))
    return [(sentence(clause, language), clause.tense) for clause in clauses]


def sample_files(labelled: bool = False) -> dict[str, str]:
    """The content of each TSV file, by name."""
    if labelled:
        rows = [("text", "label"), *sample_labelled("en", PAIRS_EACH, len(PAIRS))]
        return {_LABELLED: "".join(f"{text}\t{label}\n" for text, label in rows)}
    return {
        f"synthetic.{'-'.join(pair)}.tsv": "".join(
            f"{first}\t{second}\n" for first, second in sample_pairs(pair, PAIRS_EACH, seed)
        )
        for seed, pair in enumerate(PAIRS)
    }


def sample_specs(folder: Path, labelled: bool = False) -> list[str]:
    """What `--train` would say for the files of `sample_files` in `folder`."""
    if labelled:
        return [f"en={folder / _LABELLED}"]
    return [f"{a},{b}={folder / f'synthetic.{a}-{b}.tsv'}" for a, b in PAIRS]
