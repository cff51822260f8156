"""Tokenized data: a source's token ids in the cache, and the `Corpus` that tasks read."""

import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from xlm.data.arrays import Side, array_writer, id_type, mapped, spans_of
from xlm.data.blocks import Block, Findings
from xlm.data.cache import Cache
from xlm.data.formats import DataFormat, Source
from xlm.data.holdout import HeldOut, split_block
from xlm.data.iterators import Spans, Stream
from xlm.data.reader import read_source
from xlm.text.splitters import Packed, packed
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# The names of the training split and the held-out one, which begin their files' names.
SPLITS = ("train", "held")
_INT64 = np.dtype("<i8")


class Rewriter(Protocol):
    """Rewrites training rows before they are tokenized, as a distillation teacher does."""

    digest: str

    def rewrite(self, source: Source, block: Block) -> Block: ...


@dataclass(frozen=True)
class Split:
    """The training split or the held-out validation split of a source."""

    source: Source
    sides: list[Side]
    encoded: Any = None  # what `DataFormat.load` returned, such as labels or tables


@dataclass(frozen=True)
class EncodedSource:
    source: Source
    train: Split
    held_out: Split
    findings: Findings

    @property
    def notes(self) -> list[str]:
        return self.findings.describe(self.source.name, self.source.paths)


def encode_source(
    source: Source,
    tokenizer: Tokenizer,
    held: HeldOut,
    cache: Cache,
    teacher: Rewriter | None = None,
    payloads: bool = True,
) -> EncodedSource:
    """Tokenize a source, or load it from the cache. Rows in `held` form the validation split."""
    data_format = source.format

    def write_tokens(folder: Path) -> None:
        findings = Findings()
        blocks = _split_blocks(source, held, findings, teacher)
        _write_tokens(folder, source, blocks, tokenizer, findings)

    def write_payloads(folder: Path) -> None:
        blocks = _split_blocks(source, held, Findings(), teacher)
        data_format.encode(source, blocks, tokenizer, folder)

    teacher_digest = teacher.digest if teacher else None
    key = [source.cache_key, tokenizer.fingerprint, held.digest, teacher_digest]
    token_folder = cache.entry("tokens", key, write_tokens)
    summary = json.loads((token_folder / "summary.json").read_bytes())

    splits = []
    for split_name in SPLITS:
        sides = []
        for name in _side_names(source, split_name):
            sides.append(_load_side(token_folder, name, tokenizer, summary["sizes"][name]))
        encoded = None
        if data_format.layout and payloads:
            folder = cache.entry(data_format.layout, [key, tokenizer.added], write_payloads)
            encoded = data_format.load(source, sides, folder, split_name)
        splits.append(Split(source, sides, encoded))
    train, held_out = splits
    return EncodedSource(source, train, held_out, Findings(**summary["findings"]))


def _side_names(source: Source, split_name: str) -> list[str]:
    return [f"{split_name}{side}" for side in range(len(source.languages))]


def _text_vocab_size(tokenizer: Tokenizer) -> int:
    """Added special tokens never occur in text, so runs that differ only in them share an entry."""
    return max(len(tokenizer.splitter.tokens), tokenizer.eos_id + 1)


def _load_side(folder: Path, name: str, tokenizer: Tokenizer, text_bytes: int) -> Side:
    counts = np.fromfile(folder / f"{name}.counts", _INT64)
    return Side(
        tokens=mapped(folder / f"{name}.tokens", id_type(_text_vocab_size(tokenizer))),
        lengths=mapped(folder / f"{name}.lengths"),
        counts=np.pad(counts, (0, len(tokenizer) - len(counts))),
        size=text_bytes + int(counts[tokenizer.eos_id]),
    )


def _write_tokens(
    folder: Path,
    source: Source,
    blocks: Iterable[tuple[str, Block]],
    tokenizer: Tokenizer,
    findings: Findings,
) -> None:
    """Write each side's arrays, and a summary with the `findings` that reading `blocks` adds."""
    log.info("Tokenizing %s", source.name)
    vocab_size = _text_vocab_size(tokenizer)
    counts = {}
    sizes = {}
    for split_name in SPLITS:
        for name in _side_names(source, split_name):
            counts[name] = np.zeros(vocab_size, _INT64)
            sizes[name] = 0
    with array_writer(folder) as append:
        for split_name, block in blocks:
            for name, texts in zip(_side_names(source, split_name), block.sides, strict=True):
                ids, lengths = encode_rows(tokenizer, texts, block)
                append(f"{name}.tokens", ids, id_type(vocab_size))
                append(f"{name}.lengths", lengths)
                counts[name] += np.bincount(ids, minlength=vocab_size)
                sizes[name] += len("".join(texts).encode())
        for name, token_counts in counts.items():
            append(f"{name}.counts", token_counts, _INT64)
    summary = {"findings": dataclasses.asdict(findings), "sizes": sizes}
    (folder / "summary.json").write_bytes(json.dumps(summary).encode())


def encode_rows(tokenizer: Tokenizer, texts: Sequence[str], block: Block) -> Packed:
    """Return the token ids of one side of a block, with <eos> added, and each row's length."""
    if all(block.starts):
        ids, lengths = tokenizer.splitter.encode_lines(texts)
    else:
        ids, lengths = _encode_pieces(tokenizer, texts, block.starts)
    # A blank row gets no <eos>, but the empty end of a long sentence does.
    is_blank = (lengths == 0) & np.array(block.starts, bool)
    gets_eos = np.array(block.ends, bool) & ~is_blank
    ids = np.insert(ids, lengths.cumsum()[gets_eos], tokenizer.eos_id)
    return ids, np.where(gets_eos, lengths + 1, lengths)


def _encode_pieces(tokenizer: Tokenizer, texts: Sequence[str], starts: Sequence[bool]) -> Packed:
    """A piece that continues a sentence must not get the space that is put before a first word."""
    ids_by_row: dict[int, list[int]] = {}
    for is_start in (True, False):
        rows = [row for row in range(len(texts)) if starts[row] == is_start]
        if rows:
            encoded = tokenizer.splitter.encode([texts[row] for row in rows], not is_start)
            ids_by_row.update(zip(rows, encoded, strict=True))
    return packed([ids_by_row[row] for row in range(len(texts))])


def _split_blocks(
    source: Source, held: HeldOut, findings: Findings, teacher: Rewriter | None
) -> Iterator[tuple[str, Block]]:
    """Yield each block's training rows and validation rows, each with its split's name."""
    validation_rows: set[tuple[str, ...]] = set()
    for block in read_source(source, findings):
        training, held_out = split_block(block, held)
        held_out = _without_repeats(held_out, validation_rows)
        reason = "also in the validation data" if held.overlap else "repeating held-out text"
        findings.drop(reason, len(block) - len(training) - len(held_out))
        if teacher:
            training = teacher.rewrite(source, training)
        yield from zip(SPLITS, (training, held_out), strict=True)


def _without_repeats(block: Block, earlier_rows: set[tuple[str, ...]]) -> Block:
    """Return the rows that are not among `earlier_rows`, and add them there."""
    new_rows = []
    for index, row in enumerate(zip(*block.sides, strict=True)):
        if row not in earlier_rows:
            earlier_rows.add(row)
            new_rows.append(index)
    return block.select(new_rows)


@dataclass(frozen=True)
class Pairs:
    first: Spans  # without <eos>
    second: Spans
    dropped: Counter[str]  # by reason


class Corpus:
    """Tokenized data by language, as token streams, sentence pairs or a task's own format."""

    def __init__(
        self,
        splits: Sequence[Split],
        held: HeldOut | None = None,
        pairs: Sequence[tuple[str, str]] | None = None,
        is_held_out: bool = False,
    ) -> None:
        """`held` is what the splits were made by, and `pairs` narrows `language_pairs`."""
        self._splits = splits
        self._held = held or HeldOut()
        self.is_held_out = is_held_out  # whether these are the held-out splits
        self._pairs = pairs
        self._blocks: dict[int, list[Block]] = {}  # by the index of the split
        self._texts: dict[str, list[tuple[Side, Split]]] = {}  # by language
        text_keys = set()
        for split in splits:
            for index, side in enumerate(split.sides):
                # A file that is aligned with several others is still one text.
                key = split.source.text_key(index)
                if len(side.tokens) and key not in text_keys:
                    text_keys.add(key)
                    self._texts.setdefault(split.source.languages[index], []).append((side, split))

    def _sides(self, language: str) -> list[Side]:
        return [side for side, _ in self._texts[language]]

    @property
    def languages(self) -> list[str]:
        return list(self._texts)

    @property
    def sources(self) -> list[Source]:
        return [split.source for split in self._splits]

    @property
    def language_pairs(self) -> list[tuple[str, str]]:
        """The language pairs that have parallel data, each in the order first given."""
        pairs = pairs_of([split.source for split in self._splits if len(split.sides[0].lengths)])
        if self._pairs is None:
            return pairs
        wanted = set(map(frozenset, self._pairs))
        return [pair for pair in pairs if frozenset(pair) in wanted]

    def only(self, wanted: Callable[[Source], bool]) -> "Corpus":
        """Return the part of this corpus that comes from the `wanted` sources."""
        splits = [split for split in self._splits if wanted(split.source)]
        return Corpus(splits, self._held, is_held_out=self.is_held_out)

    # Sizes

    def counts(self, language: str) -> np.ndarray:
        """Return the occurrences of each token id."""
        total: np.ndarray = np.sum([side.counts for side in self._sides(language)], axis=0)
        return total

    def sizes(self, language: str) -> dict[str, int]:
        """Return the amount of data in a language, by unit, such as {"lines": 1000}."""
        sizes: dict[str, float] = {}
        for side, split in self._texts[language]:
            unit, count = split.source.format.size(split.source, side, split.encoded)
            sizes[unit] = sizes.get(unit, 0) + count
        return {unit: round(count) for unit, count in sizes.items()}

    def rows(self, language: str) -> int:
        return sum(self.sizes(language).values())

    def bytes_per_token(self, language: str) -> float:
        return sum(side.size for side in self._sides(language)) / len(self.stream(language))

    # Token ids

    def stream(self, language: str) -> Stream:
        return Stream([side.tokens for side in self._sides(language)])

    def sentences(self, language: str) -> Spans:
        """Return each line without its <eos>. A blank one has no tokens."""
        spans = spans_of(self._sides(language))
        return Spans(spans.stream, spans.starts, np.maximum(spans.lengths - 1, 0))

    def records(self, language: str, longest: int) -> Spans:
        """Return each line as its own sequence, after the <eos> that also starts a prompt."""
        spans = spans_of(self._sides(language)).cut(longest)
        return Spans(spans.stream, spans.starts - 1, spans.lengths + 1)

    def pairs(self, first: str, second: str, limits: Sequence[tuple[int, int]]) -> Pairs:
        """Return the sentence pairs whose lengths are within each side's (min, max) `limits`."""
        first_sides = []
        second_sides = []
        for split in self._splits:
            languages = split.source.languages
            if first in languages and second in languages:
                first_sides.append(split.sides[languages.index(first)])
                second_sides.append(split.sides[languages.index(second)])
        halves = [spans_of(first_sides), spans_of(second_sides)]

        lengths = np.stack([half.lengths - 1 for half in halves])  # [2, pairs], without <eos>
        bounds = np.array(limits)  # [2 sides, min and max]
        faults = {
            "with a blank side": lengths <= 0,
            "under --src-minlen or --tgt-minlen": lengths < bounds[:, :1],
            "over --src-maxlen or --tgt-maxlen": lengths > bounds[:, 1:],
        }
        kept = np.ones(lengths.shape[1], bool)
        dropped: Counter[str] = Counter()
        for reason, is_faulty in faults.items():
            # A pair is counted under its first fault only.
            failing = kept & is_faulty.any(0)
            if failing.any():
                dropped[reason] = int(failing.sum())
                kept &= ~failing
        spans = [Spans(half.stream, half.starts[kept], half.lengths[kept] - 1) for half in halves]
        return Pairs(spans[0], spans[1], dropped)

    def encoded(self, layout: str) -> Iterator[tuple[str, Any]]:
        """Yield the language and the loaded data of each source whose format has this `layout`."""
        for split in self._splits:
            if split.source.kind == layout and split.encoded is not None:
                yield split.source.languages[0], split.encoded

    # Raw text

    def pair_texts(self, first: str, second: str) -> Iterator[tuple[str, str]]:
        """Yield the non-blank pairs as raw text, from the files: tokenizing may be lossy."""
        for source, block in self.blocks(lambda source: {first, second} <= set(source.languages)):
            first_texts = block.sides[source.languages.index(first)]
            second_texts = block.sides[source.languages.index(second)]
            for pair in zip(first_texts, second_texts, strict=True):
                if all(pair):
                    yield pair

    def blocks(self, wanted: Callable[[Source], bool]) -> Iterator[tuple[Source, Block]]:
        """Yield the raw text of the `wanted` sources, for scoring. It is kept in memory."""
        for index, source in enumerate(self.sources):
            if not wanted(source):
                continue
            if index not in self._blocks:
                self._blocks[index] = list(self._read(source))
            for block in self._blocks[index]:
                yield source, block

    def _read(self, source: Source) -> Iterator[Block]:
        for block in read_source(source):
            training, held_out = split_block(block, self._held)
            yield held_out if self.is_held_out else training


def pairs_of(sources: Sequence[Source]) -> list[tuple[str, str]]:
    """Return the pairs of languages that the sources have parallel text in."""
    return distinct_pairs(DataFormat().language_pairs(sources))


def distinct_pairs(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return each pair of languages once, in the order in which it first comes."""
    first_spelling: dict[frozenset[str], tuple[str, str]] = {}
    for pair in pairs:
        first_spelling.setdefault(frozenset(pair), pair)
    return list(first_spelling.values())
