"""Tokenized data: memory-mapped token ids in the cache, and the `Corpus` that tasks read."""

import dataclasses
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from xlm.compat import ReleasedCorpus
from xlm.data.cache import Cache
from xlm.data.formats import DataFormat
from xlm.data.holdout import HeldOut, split_block
from xlm.data.iterators import Ids, Spans, Stream
from xlm.data.reader import Block, Findings, read_source
from xlm.data.sources import Source
from xlm.text.splitters import Packed, packed
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SPLITS = ("train", "held")
INT32 = np.dtype("<i4")
_BUFFER_BYTES = 1 << 17
_LARGEST_PRIVATE_MAP = 1 << 28  # the system counts torch's map as memory that may be written


class Rewriter(Protocol):
    """Rewrites training rows before they are tokenized, as a distillation teacher does."""

    digest: str

    def rewrite(self, source: Source, block: Block) -> Block: ...


@dataclass(frozen=True)
class Side:
    """The tokenized text of one column: one language of a parallel corpus, or one field."""

    tokens: Ids  # all rows concatenated, with <eos> after each sentence
    lengths: Ids  # tokens per row, <eos> included; 0 for a blank row
    counts: Ids  # occurrences of each token id
    size: int  # bytes of UTF-8 text, plus one for each <eos>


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


def id_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


@contextmanager
def array_writer(folder: Path) -> Iterator[Callable[..., None]]:
    """Yield a function that appends numbers to a named file, for `mapped` to memory-map."""
    pending: dict[str, bytearray] = {}  # a corpus may have more sides than files can be open

    def flush(name: str) -> None:
        with (folder / name).open("ab") as file:
            file.write(pending.pop(name))

    def append(name: str, numbers: ArrayLike, dtype: np.dtype[Any] = INT32) -> None:
        pending.setdefault(name, bytearray()).extend(np.asarray(numbers, dtype).tobytes())
        if len(pending[name]) > _BUFFER_BYTES:
            flush(name)

    yield append
    for name in list(pending):
        flush(name)


def mapped(path: Path, dtype: np.dtype[Any] = INT32) -> Ids:
    """Memory-map a file. NumPy's map keeps the file open, and a process may open only a few."""
    size = path.stat().st_size if path.exists() else 0
    if size < _BUFFER_BYTES:
        return np.fromfile(path, dtype) if size else np.zeros(0, dtype)
    if size > _LARGEST_PRIVATE_MAP or not str(path).isascii() or os.name != "posix":
        return np.memmap(path, dtype, "r")
    import torch

    ids: Ids = torch.from_file(str(path), False, size, dtype=torch.uint8).numpy().view(dtype)
    return ids


def encode_source(
    source: Source,
    tokenizer: Tokenizer,
    held: HeldOut,
    cache: Cache,
    teacher: Rewriter | None = None,
    payloads: bool = True,
) -> EncodedSource:
    """Tokenize a source, or load it from the cache. Rows in `held` form the validation split."""
    # Added special tokens never occur in text, so runs that differ only in them share an entry.
    vocab_size = max(len(tokenizer.splitter.tokens), tokenizer.eos_id + 1)
    key = [source.cache_key, tokenizer.fingerprint, held.digest, teacher and teacher.digest]
    folder = cache.entry(
        "tokens", key, lambda to: _write_tokens(to, source, tokenizer, held, vocab_size, teacher)
    )
    summary = json.loads((folder / "summary.json").read_bytes())

    def side(name: str) -> Side:
        counts = np.fromfile(folder / f"{name}.counts", "<i8")
        return Side(
            mapped(folder / f"{name}.tokens", id_type(vocab_size)),
            mapped(folder / f"{name}.lengths"),
            np.pad(counts, (0, len(tokenizer) - len(counts))),
            summary["sizes"][name] + int(counts[tokenizer.eos_id]),
        )

    def split(name: str) -> Split:
        sides, data = [side(f"{name}{n}") for n in range(len(source.languages))], source.format
        if not (data.layout and payloads):
            return Split(source, sides)
        blocks = _split_blocks(source, held, Findings(), teacher)
        write = partial(data.encode, source, blocks, tokenizer)
        written = cache.entry(data.layout, [key, tokenizer.added], write)
        return Split(source, sides, data.load(source, sides, written, name))

    train, held_out = map(split, SPLITS)
    return EncodedSource(source, train, held_out, Findings(**summary["findings"]))


def encode_rows(tokenizer: Tokenizer, texts: Sequence[str], block: Block) -> Packed:
    """Return the token ids of one side of a block, with <eos> added, and each row's length."""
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


def _split_blocks(
    source: Source, held: HeldOut, findings: Findings, teacher: Rewriter | None
) -> Iterator[tuple[str, Block]]:
    """Yield each block's training rows and validation rows, each with its split's name."""
    seen: set[tuple[str, ...]] = set()
    for block in read_source(source, findings):
        training, held_out = split_block(block, held)
        held_out = held_out.select(_first_seen(held_out, seen))
        findings.drop("repeating held-out text", len(block) - len(training) - len(held_out))
        training = teacher.rewrite(source, training) if teacher else training
        yield from zip(SPLITS, (training, held_out), strict=True)


def _write_tokens(
    folder: Path,
    source: Source,
    tokenizer: Tokenizer,
    held: HeldOut,
    vocab_size: int,
    teacher: Rewriter | None,
) -> None:
    log.info("Tokenizing %s", source.name)
    findings = Findings()
    names = [f"{part}{i}" for part in SPLITS for i in range(len(source.languages))]
    counts = {name: np.zeros(vocab_size, "<i8") for name in names}
    sizes = dict.fromkeys(names, 0)
    with array_writer(folder) as append:
        for split, rows in _split_blocks(source, held, findings, teacher):
            for index, texts in enumerate(rows.sides):
                name, (ids, lengths) = f"{split}{index}", encode_rows(tokenizer, texts, rows)
                append(f"{name}.tokens", ids, id_type(vocab_size))
                append(f"{name}.lengths", lengths)
                counts[name] += np.bincount(ids, minlength=vocab_size)
                sizes[name] += len("".join(texts).encode())
        for name in names:
            append(f"{name}.counts", counts[name], counts[name].dtype)
    summary = {"findings": dataclasses.asdict(findings), "sizes": sizes}
    (folder / "summary.json").write_bytes(json.dumps(summary).encode())


def _first_seen(block: Block, seen: set[tuple[str, ...]]) -> list[int]:
    first = []
    for index, row in enumerate(zip(*block.sides, strict=True)):
        if row not in seen:
            seen.add(row)
            first.append(index)
    return first


@dataclass(frozen=True)
class Pairs:
    first: Spans  # without <eos>
    second: Spans
    dropped: Counter[str]


class Corpus(ReleasedCorpus):
    """Tokenized data by language, as token streams, sentence pairs or a task's own format."""

    def __init__(
        self,
        splits: Sequence[Split],
        held: HeldOut | None = None,
        pairs: Sequence[tuple[str, str]] | None = None,
    ) -> None:
        """`held` makes `blocks` keep only held-out rows, and `pairs` narrows `language_pairs`."""
        self._splits, self._held, self._pairs = splits, held, pairs
        self._blocks: dict[int, list[Block]] = {}
        texts: dict[str, dict[object, tuple[Side, Split]]] = {}
        for split in splits:
            for index, side in enumerate(split.sides):
                language, key = split.source.languages[index], split.source.text_key(index)
                if len(side.tokens):
                    texts.setdefault(language, {}).setdefault(key, (side, split))
        self._side_splits = {language: list(each.values()) for language, each in texts.items()}
        self._texts = {name: [side for side, _ in each] for name, each in self._side_splits.items()}

    @property
    def languages(self) -> list[str]:
        return list(self._texts)

    @property
    def sources(self) -> list[Source]:
        return [split.source for split in self._splits]

    @property
    def language_pairs(self) -> list[tuple[str, str]]:
        """The language pairs that have parallel data, each in the order first given."""
        found = pairs_of([split.source for split in self._splits if len(split.sides[0].lengths)])
        wanted = {*map(frozenset, found if self._pairs is None else self._pairs)}
        return [pair for pair in found if frozenset(pair) in wanted]

    def only(self, wanted: Callable[[Source], bool]) -> "Corpus":
        """Return the part of this corpus that comes from the `wanted` sources."""
        return Corpus([each for each in self._splits if wanted(each.source)], self._held)

    def counts(self, language: str) -> np.ndarray:
        total: np.ndarray = np.sum([side.counts for side in self._texts[language]], axis=0)
        return total

    def sizes(self, language: str) -> dict[str, int]:
        """Return the amount of data in a language, by unit, such as {"lines": 1000}."""
        sizes: dict[str, float] = {}
        for side, split in self._side_splits[language]:
            unit, count = split.source.format.size(split.source, side, split.encoded)
            sizes[unit] = sizes.get(unit, 0) + count
        return {unit: round(count) for unit, count in sizes.items()}

    def rows(self, language: str) -> int:
        return sum(self.sizes(language).values())

    def bytes_per_token(self, language: str) -> float:
        return sum(side.size for side in self._texts[language]) / len(self.stream(language))

    def stream(self, language: str) -> Stream:
        return Stream([side.tokens for side in self._texts[language]])

    def sentences(self, language: str) -> Spans:
        """Return each line without its <eos>. A blank one has no tokens."""
        spans = spans_of(self._texts[language])
        return Spans(spans.stream, spans.starts, np.maximum(spans.lengths - 1, 0))

    def records(self, language: str, longest: int) -> Spans:
        """Return each line as its own sequence, after the <eos> that also starts a prompt."""
        spans = spans_of(self._texts[language]).cut(longest)
        return Spans(spans.stream, spans.starts - 1, spans.lengths + 1)

    def pairs(self, first: str, second: str, limits: Sequence[tuple[int, int]]) -> Pairs:
        """Return the sentence pairs whose lengths are within each side's (min, max) `limits`."""
        parallel = [
            [split.sides[split.source.languages.index(name)] for name in (first, second)]
            for split in self._splits
            if {first, second} <= set(split.source.languages)
        ]
        halves = [spans_of(half) for half in zip(*parallel, strict=True)]
        lengths = np.stack([half.lengths - 1 for half in halves])
        bounds = np.array(limits)
        kept = np.ones(lengths.shape[1], bool)
        dropped: Counter[str] = Counter()
        for reason, failing in (
            ("with a blank side", lengths <= 0),
            ("under --src-minlen or --tgt-minlen", lengths < bounds[:, :1]),
            ("over --src-maxlen or --tgt-maxlen", lengths > bounds[:, 1:]),
        ):
            dropped[reason] = int((kept & failing.any(0)).sum())
            kept &= ~failing.any(0)
        spans = [Spans(half.stream, half.starts[kept], half.lengths[kept] - 1) for half in halves]
        return Pairs(spans[0], spans[1], +dropped)

    def pair_texts(self, first: str, second: str) -> Iterator[tuple[str, str]]:
        """Yield the non-blank pairs as raw text, from the files: tokenizing may be lossy."""
        for source, rows in self.blocks(lambda source: {first, second} <= {*source.languages}):
            a, b = map(source.languages.index, (first, second))
            yield from filter(all, zip(rows.sides[a], rows.sides[b], strict=True))

    def blocks(self, wanted: Callable[[Source], bool]) -> Iterator[tuple[Source, Block]]:
        """Yield the raw text of the `wanted` sources, for scoring. It is kept in memory."""
        for index, source in enumerate(split.source for split in self._splits):
            if wanted(source) and index not in self._blocks:
                held, read = self._held, read_source(source)
                self._blocks[index] = [b if held is None else split_block(b, held)[1] for b in read]
            yield from ((source, block) for block in self._blocks.get(index, ()) if wanted(source))

    def encoded(self, layout: str) -> Iterator[tuple[str, Any]]:
        """Yield the language and the loaded data of each source that has this `layout`."""
        for split in self._splits:
            if split.source.layout == layout and split.encoded is not None:
                yield split.source.languages[0], split.encoded


def pairs_of(sources: Sequence[Source]) -> list[tuple[str, str]]:
    return distinct_pairs(DataFormat().language_pairs(sources))


def distinct_pairs(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return each pair of languages once, in the order in which it first comes."""
    found: dict[frozenset[str], tuple[str, str]] = {}
    for pair in pairs:
        found.setdefault(frozenset(pair), pair)
    return list(found.values())


def spans_of(sides: Sequence[Side]) -> Spans:
    lengths = np.concatenate([side.lengths for side in sides])
    return Spans.tiling([side.tokens for side in sides], lengths)
