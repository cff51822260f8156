"""Minimal pairs, as in BLiMP: how often the acceptable sentence is the likelier of two."""

import dataclasses
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from xlm.config import EvaluateOptions, GenerateOptions
from xlm.data.blocks import Block, Findings, blocks_of
from xlm.data.columns import ColumnChoice
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.layout import FileLayout
from xlm.data.reader import read_source, table_rows
from xlm.data.sniff import head_lines
from xlm.data.sniff_table import sniff_table
from xlm.data.table_sample import Sample
from xlm.data.tabular import parse_record
from xlm.errors import DataError, warn
from xlm.inference.scoring import score_texts
from xlm.tasks.multitask import MultiTaskModel

# The acceptable sentence's column and the other's, in BLiMP, MultiBLiMP and their relatives.
_COLUMNS = (
    ("sentence_good", "sentence_bad"),
    ("good_sentence", "bad_sentence"),
    ("sen", "wrong_sen"),
    ("good", "bad"),
)
_GROUPS = ("linguistics_term", "phenomenon")


def _columns(path: Path, encoding: str | None) -> list[str]:
    """Return the names of the two sentences and of any group; none if it has no minimal pairs."""
    first = next(filter(str.strip, head_lines(path, encoding)), "")
    names = {
        each.strip('" ').casefold() for each in parse_record(first) or re.split("[\t,;]", first)
    }
    pair = next((pair for pair in _COLUMNS if names >= {*pair}), ())
    return [*pair, *[name for name in _GROUPS if name in names][:1]] if pair else []


class _Named(ColumnChoice):
    def choose(self, table: Sample) -> list[int]:
        return list(map(table.asked, self.asked))


class MinimalPairs(DataFormat):
    """A row's sides are the acceptable sentence and the other, and its payload is its group."""

    layout = "minimal_pairs"
    has_fields = True

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        is_ours = not options.columns and _columns(path, options.encoding)
        return Claim.BY_CONTENT if is_ours else Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        return Source((language,) * 2, self.layout, ((path,),), options, self)

    def sniff(self, source: Source, path: Path) -> FileLayout:
        encoding = source.options.encoding
        return sniff_table(path, encoding, _Named(asked=_columns(path, encoding)))

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        path = source.paths[file]
        for block in blocks_of(table_rows(source, file, findings), file):
            good, bad, *group = block.sides
            for line, *pair in zip(block.lines, good, bad, strict=True):
                if not all(pair):
                    raise DataError(f"{path}, line {line}: one of the two sentences is blank.")
            groups = group[0] if group else [""] * len(block)
            yield dataclasses.replace(block, sides=[good, bad], payload=groups)


def minimal_pair_scores(
    network: MultiTaskModel, sources: Sequence[Source], options: EvaluateOptions
) -> dict[str, float]:
    scores = {}
    for source in sources:
        language, findings = source.languages[0], Findings()
        blocks = list(read_source(source, findings))
        findings.first_row = ""
        for note in findings.describe(source.name, source.paths):
            warn(note)
        texts = [text for block in blocks for row in zip(*block.sides, strict=True) for text in row]
        known = language if network.options.lang_embed else None
        how = GenerateOptions(batch_size=options.batch_size, lang=known)
        distinct = list(dict.fromkeys(texts))  # so that rounding cannot decide between equals
        found = score_texts(network.by_name, distinct, how)
        shown = tqdm(found, total=len(distinct), unit="line", disable=None, delay=2, leave=False)
        score = {text: each.log_probability for text, each in zip(distinct, shown, strict=True)}
        pairs = [
            (score[good], score[bad]) for good, bad in zip(texts[::2], texts[1::2], strict=True)
        ]
        if ties := sum(good == bad for good, bad in pairs):
            warn(f"{source.name}: {ties:,} pair(s) score alike, which counts as wrong")
        by_metric: dict[str, list[bool]] = {"accuracy": []}
        groups = (group for block in blocks for group in block.payload)
        for group, (good, bad) in zip(groups, pairs, strict=True):
            for metric in ["accuracy"] + [f"accuracy_{re.sub('[/@]', '_', group)}"] * bool(group):
                by_metric.setdefault(metric, []).append(good > bad)
        for metric, hits in sorted(by_metric.items()):
            scores[f"minimal_pairs/{language}/{metric}"] = statistics.fmean(hits)
    return scores
