"""The token cache: a source's ids in flat files, written once and then memory-mapped."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from xlm.data.blocks import Block
from xlm.data.cache import Cache
from xlm.data.findings import Findings
from xlm.data.holdout import split_block
from xlm.data.prompting import Prompting
from xlm.data.reader import read_source
from xlm.data.sheet_cache import CachedSheets, write_sheets
from xlm.data.sources import Source
from xlm.data.spans import Ids, mapped
from xlm.data.templated import Templated, read_templated, write_templated
from xlm.text.tokenizer import Tokenizer
from xlm.text.word_memo import Packed, packed

log = logging.getLogger(__name__)


class Rewriter(Protocol):
    """Changes the rows that are trained on."""

    digest: str

    def rewrite(self, source: Source, block: Block) -> Block: ...


@dataclass(frozen=True)
class Labels:
    names: list[str]  # of a whole source, in the order of their first rows
    ids: Ids  # of each row


@dataclass(frozen=True)
class Side:
    """One language's half of a source."""

    tokens: Ids  # all rows end to end, each sentence closed by <eos>
    lengths: Ids  # of each row, <eos> included; 0 for a blank side
    counts: Ids  # of each id
    size: int  # of the text in UTF-8, with a byte for each <eos>
    labels: Labels | None = None
    templated: Templated | None = None
    sheets: CachedSheets | None = None


@dataclass(frozen=True)
class EncodedSource:
    source: Source
    sides: list[Side]
    held_out: list[Side]
    findings: Findings


def id_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def encode_source(
    source: Source,
    tokenizer: Tokenizer,
    held: Set[str],
    cache: Cache,
    teacher: Rewriter | None = None,
) -> EncodedSource:
    # Added tags never occur in text, so runs that differ only in them share an entry.
    types = max(len(tokenizer.splitter.tokens), tokenizer.eos_id + 1)
    held_digest = hashlib.sha256(json.dumps(sorted(held)).encode()).hexdigest()
    inputs = [
        source.digest,
        tokenizer.fingerprint,
        held_digest,
        *([teacher.digest] if teacher else []),
    ]
    folder = cache.entry(
        "tokens", inputs, lambda folder: _build(folder, source, tokenizer, held, types, teacher)
    )
    templated = {}
    if template := source.template:
        splits, prompting = (
            _splits(source, held, Findings(), teacher),
            Prompting(template, tokenizer),
        )
        records = cache.entry(
            "records", [inputs, tokenizer.added], lambda to: write_templated(to, splits, prompting)
        )
        templated = {
            p: read_templated(records, p, len(template.tag_values)) for p in ("train", "held")
        }
    sheets = {}
    if source.layout == "sheets":
        splits = _splits(source, held, Findings(), None)
        cells = cache.entry("sheets", inputs, lambda to: write_sheets(to, splits, tokenizer))
        sheets = {part: CachedSheets(cells, part) for part in ("train", "held")}

    summary = json.loads((folder / "summary.json").read_bytes())

    def side(part: str, index: int) -> Side:
        name = f"{part}{index}"
        counts = np.fromfile(folder / f"{name}.counts", "<i8")
        labels = Labels(summary["labels"], mapped(folder / f"{part}.labels", np.dtype("<i4")))
        return Side(
            mapped(folder / f"{name}.tokens", id_type(types)),
            mapped(folder / f"{name}.lengths", np.dtype("<i4")),
            np.pad(counts, (0, len(tokenizer) - len(counts))),
            summary["sizes"][name] + int(counts[tokenizer.eos_id]),
            labels if source.layout == "labelled" else None,
            templated.get(part),
            sheets.get(part),
        )

    indices = range(len(source.languages))
    return EncodedSource(
        source,
        [side("train", index) for index in indices],
        [side("held", index) for index in indices],
        Findings(**summary["findings"]),
    )


def encode_rows(tokenizer: Tokenizer, texts: Sequence[str], block: Block) -> Packed:
    """The ids of one side of a block, with <eos> where a sentence ends, and each row's length."""
    if all(block.starts):
        ids, lengths = tokenizer.splitter.encode_lines(texts)
    else:
        groups = {
            starts: iter(tokenizer.splitter.encode(chosen, not starts))
            for starts in (True, False)
            if (chosen := [t for t, s in zip(texts, block.starts, strict=True) if s == starts])
        }
        ids, lengths = packed([next(groups[starts]) for starts in block.starts])
    closed = np.array(block.ends, bool) & ((lengths > 0) | ~np.array(block.starts, bool))
    return np.insert(ids, lengths.cumsum()[closed], tokenizer.eos_id), lengths + closed


def _splits(
    source: Source, held: Set[str], findings: Findings, teacher: Rewriter | None
) -> Iterator[tuple[Block, Block]]:
    """Each block's rows to train on, and those to validate on."""
    validating: set[tuple[str, ...]] = set()
    for block in read_source(source, findings):
        training, held_out = split_block(block, held)
        held_out = held_out.select(_first_seen(held_out, validating))
        findings.drop("repeating held-out text", len(block) - len(training) - len(held_out))
        yield teacher.rewrite(source, training) if teacher else training, held_out


def _build(
    folder: Path,
    source: Source,
    tokenizer: Tokenizer,
    held: Set[str],
    types: int,
    teacher: Rewriter | None,
) -> None:
    log.info("Tokenizing %s", source.name)
    findings = Findings()
    names = [f"{part}{i}" for part in ("train", "held") for i in range(len(source.languages))]
    counts = {name: np.zeros(types, "<i8") for name in names}
    sizes = dict.fromkeys(names, 0)
    labels: dict[str, int] = {}
    with ExitStack() as stack:
        kinds = [*product(names, ["tokens", "lengths"]), *product(["train", "held"], ["labels"])]
        files = {key: stack.enter_context((folder / ".".join(key)).open("wb")) for key in kinds}
        for training, held_out in _splits(source, held, findings, teacher):
            for part, rows in (("train", training), ("held", held_out)):
                numbers = [labels.setdefault(label, len(labels)) for label in rows.labels]
                files[part, "labels"].write(np.array(numbers, "<i4").tobytes())
                for index, texts in enumerate(rows.sides):
                    name, (ids, lengths) = f"{part}{index}", encode_rows(tokenizer, texts, rows)
                    files[name, "tokens"].write(ids.astype(id_type(types)).tobytes())
                    files[name, "lengths"].write(lengths.astype("<i4").tobytes())
                    counts[name] += np.bincount(ids, minlength=types)
                    sizes[name] += len("".join(texts).encode())
    for name in names:
        (folder / f"{name}.counts").write_bytes(counts[name].tobytes())
    summary = {"findings": dataclasses.asdict(findings), "sizes": sizes, "labels": list(labels)}
    (folder / "summary.json").write_bytes(json.dumps(summary).encode())


def _first_seen(block: Block, seen: set[tuple[str, ...]]) -> list[int]:
    first = []
    for index, row in enumerate(zip(*block.sides, strict=True)):
        if row not in seen:
            seen.add(row)
            first.append(index)
    return first
