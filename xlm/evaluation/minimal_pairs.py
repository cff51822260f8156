"""Minimal pairs, as in BLiMP: how often the acceptable sentence is the likelier of two."""

import dataclasses
import logging
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from xlm.config import EvaluateOptions, GenerateOptions
from xlm.data.blocks import Block, Findings, blocks_of
from xlm.data.columns import ColumnChoice
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.layout import FileLayout
from xlm.data.reader import read_source, table_rows
from xlm.data.sniff_table import names_at_top, sniff_table
from xlm.data.table_sample import Sample
from xlm.errors import DataError, warn
from xlm.inference.scoring import score_texts
from xlm.tasks.multitask import MultiTaskModel

log = logging.getLogger(__name__)

# The acceptable sentence's column and the other's, in BLiMP, MultiBLiMP and their relatives.
_SENTENCE_COLUMNS = (
    ("sentence_good", "sentence_bad"),
    ("good_sentence", "bad_sentence"),
    ("sen", "wrong_sen"),
    ("good", "bad"),
)
# The column that says what a pair tests. Each of its values gets an accuracy of its own.
_GROUP_COLUMNS = ("linguistics_term", "phenomenon")


# Reading


class MinimalPairs(DataFormat):
    """A row's sides are the acceptable sentence and the other, and its payload is its group."""

    layout = "minimal_pairs"
    has_fields = True

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        # With --columns, the user asks for those as ordinary text.
        if not options.columns and _columns(path, options.encoding):
            return Claim.BY_CONTENT
        return Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        return Source((language, language), self.layout, ((path,),), options, self)

    def sniff(self, source: Source, path: Path) -> FileLayout:
        encoding = source.options.encoding
        return sniff_table(path, encoding, _NamedColumns(asked=_columns(path, encoding)))

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        path = source.paths[file]
        for block in blocks_of(table_rows(source, file, findings), file):
            good_texts, bad_texts = block.sides[:2]
            for line, good, bad in zip(block.lines, good_texts, bad_texts, strict=True):
                if not good or not bad:
                    raise DataError(f"{path}, line {line}: one of the two sentences is blank.")
            has_groups = len(block.sides) > 2
            groups = block.sides[2] if has_groups else [""] * len(block)
            yield dataclasses.replace(block, sides=[good_texts, bad_texts], payload=groups)


class _NamedColumns(ColumnChoice):
    """Takes exactly the columns that are asked for, in that order."""

    def choose(self, table: Sample) -> list[int]:
        return [table.asked(name) for name in self.asked]


def _columns(path: Path, encoding: str | None) -> list[str]:
    """Return the names of the two sentences and of any group; none if it has no minimal pairs."""
    names = names_at_top(path, encoding)
    groups = [name for name in _GROUP_COLUMNS if name in names]
    for good, bad in _SENTENCE_COLUMNS:
        if good in names and bad in names:
            return [good, bad, *groups[:1]]
    return []


# Scoring


class _Pair(NamedTuple):
    good: str
    bad: str
    group: str  # "" if it has none


def minimal_pair_scores(
    network: MultiTaskModel, sources: Sequence[Source], options: EvaluateOptions
) -> dict[str, float]:
    scores = {}
    for source in sources:
        language = source.languages[0]
        # A model without language embeddings need not know the language's name.
        scoring = GenerateOptions(
            batch_size=options.batch_size, lang=language if network.options.lang_embed else None
        )
        pairs = _read_pairs(source)
        log_probabilities = _log_probabilities(network, pairs, scoring)
        for metric, accuracy in _accuracies(source.name, pairs, log_probabilities).items():
            scores[f"minimal_pairs/{language}/{metric}"] = accuracy
    return scores


def _read_pairs(source: Source) -> list[_Pair]:
    findings = Findings()
    pairs = []
    for block in read_source(source, findings):
        for good, bad, group in zip(*block.sides, block.payload, strict=True):
            pairs.append(_Pair(good, bad, group))
    # The columns were found by name, so the user need not check the first row.
    findings.first_row = ""
    for note in findings.describe(source.name, source.paths):
        log.info("%s", note)
    return pairs


def _log_probabilities(
    network: MultiTaskModel, pairs: Sequence[_Pair], options: GenerateOptions
) -> dict[str, float]:
    all_texts = []
    for pair in pairs:
        all_texts += [pair.good, pair.bad]
    # Each text is scored once, so that rounding cannot decide between two that are the same.
    texts = list(dict.fromkeys(all_texts))
    scores = score_texts(network.by_name, texts, options)
    bar = tqdm(scores, total=len(texts), unit="line", disable=None, delay=2, leave=False)
    return {text: score.log_probability for text, score in zip(texts, bar, strict=True)}


def _accuracies(
    name: str, pairs: Sequence[_Pair], log_probabilities: dict[str, float]
) -> dict[str, float]:
    """Return the `accuracy` on all pairs of the source called `name`, and each `accuracy_GROUP`."""
    outcomes: dict[str, list[bool]] = {"accuracy": []}
    ties = 0
    for pair in pairs:
        good = log_probabilities[pair.good]
        bad = log_probabilities[pair.bad]
        if good == bad:
            ties += 1
        outcomes["accuracy"].append(good > bad)
        if pair.group:
            # A score's name uses / between its parts, and @ before a layer.
            group = re.sub("[/@]", "_", pair.group)
            outcomes.setdefault(f"accuracy_{group}", []).append(good > bad)
    if ties:
        warn(f"{name}: {ties:,} pair(s) score alike, which counts as wrong")
    return {metric: statistics.fmean(outcomes[metric]) for metric in sorted(outcomes)}
