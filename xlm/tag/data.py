"""The data format of tagged sentences. The cache has each word's tag at its first piece."""

import dataclasses
import json
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xlm.config import TrainOptions
from xlm.data.arrays import Side, array_writer, mapped
from xlm.data.blocks import BadRows, Block, Findings, TextRow, blocks_of
from xlm.data.converters import for_known_labels
from xlm.data.files import LONGEST_LINE
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.iterators import Ids
from xlm.data.layout import FileLayout
from xlm.data.sniff import head_lines
from xlm.data.tagged.rows import ConllU
from xlm.data.tagged.schemes import OUTSIDE, Spelling, find_spelling
from xlm.data.tagged.sentence import Sentence, TaggedFile
from xlm.data.tagged.sniff import (
    HEAD_LINES,
    language_in_name,
    reader_for,
    sniff_tagged,
    without_titles,
)
from xlm.errors import DataError, OptionError
from xlm.inference.words import split_words
from xlm.sample import sample_tagged
from xlm.tasks.batch import NO_TARGET
from xlm.text.tokenizer import Tokenizer

_SAMPLE_SENTENCES = 1500  # the built-in sample's: enough to learn its grammar's names
_SHOWN_WORDS = 8  # with their tags, they fit on one line of the run's header
_FEW_TAGS = 20  # as many parts of speech as even a few lines may have
_TAG_NAMES_FILE = "tags.json"
_ADVICE = "Repair them. If the words or the tags are in other columns, name those with --columns."


@dataclasses.dataclass(frozen=True)
class TaggedText:
    """One split of a source, as the cache has it."""

    source: Source
    pieces: Ids  # of all sentences in turn
    tags: Ids  # an index into `names` at each word's first piece, and NO_TARGET at the others
    lengths: Ids  # each sentence's pieces
    names: list[str]  # the tags of all splits, those of spans as BIO. A name may come twice
    written_names: list[str]  # the same, as the file has them

    def counts(self) -> Counter[str]:
        """Return how many words have each of the tags that this split uses."""
        word_tags = self.tags[self.tags != NO_TARGET]
        counts: Counter[str] = Counter()
        for index, count in enumerate(np.bincount(word_tags).tolist()):
            if count:
                counts[self.names[index]] += count
        return counts


class TaggedRow(NamedTuple):
    words: list[str]
    tags: list[str]  # BIO, if they mark spans
    written_tags: list[str]  # for a model whose labels are spelt as the file's


def open_tagged(
    path: Path, options: ReadOptions, labels: Collection[str] | None = None
) -> TaggedFile | None:
    """Return the file's reader, or None for other text. `labels` are a trained tagger's."""
    layout = sniff_tagged(path, options.encoding, options.column_names, labels)
    if layout is None:
        return None
    return reader_for(path, layout)


class TagFormat(DataFormat):
    """A row's side is its words, joined by spaces. Its payload is a `TaggedRow`."""

    layout = "tagged"
    has_fields = True
    marks_tokens = True

    def __init__(self, options: TrainOptions | None = None) -> None:
        self._labels = options.labels if options else ()
        self._only_tags = bool(options and options.task == "tag")

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        if len(options.column_names) > 2:
            raise OptionError("for tagging, --columns takes the tags' column, or WORDS TAGS.")
        if options.stored_readings(path, [self.layout]):
            return Claim.BY_CONTENT
        layout = sniff_tagged(path, options.encoding, options.column_names)
        lines = head_lines(path, options.encoding)
        if layout and (self._only_tags or options.columns or not _is_dictionary(layout, lines)):
            return Claim.BY_CONTENT
        # As plain text, it would be read to its end before anything asks for its tags.
        if self._only_tags and any(len(line) > LONGEST_LINE for line in lines):
            raise DataError(
                f"{path} has a line of over {LONGEST_LINE:,} characters. A tagged file has one "
                "word or record a line."
            )
        return Claim.NONE

    def for_training(self, sources: list[Source]) -> list[Source]:
        if not any(source.kind == self.layout for source in sources):
            raise DataError(
                "--task tag needs tagged words, but --train names none. Give CoNLL (a word and its "
                "tag a line, and a blank line between sentences), CoNLL-U, a table with the header "
                'word,tag, JSON Lines with "words" and "tags", or the export of Doccano, Prodigy, '
                "spaCy or Label Studio."
            )
        return sources

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        return Source((language_in_name(path, language),), self.layout, ((path,),), options, self)

    def sniff(self, source: Source, path: Path) -> FileLayout:
        layout = sniff_tagged(path, source.options.encoding, source.options.column_names)
        assert layout is not None  # or the file would not have been claimed
        if not source.options.trained_digests:  # a resumed run keeps the labels that it has
            layout = without_titles(path, source.options.encoding, layout)
        return for_known_labels(path, layout, self._labels)

    def digest(self, source: Source) -> list[object]:
        return [_reader(source, file).stored_name for file in range(len(source.paths))]

    def sample(self) -> dict[str, str]:
        sentences = []
        for sentence in sample_tagged(_SAMPLE_SENTENCES, seed=5):
            sentences.append("".join(f"{word} {tag}\n" for word, tag in sentence))
        return {"en=synthetic.conll": "\n".join(sentences)}

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        pending: deque[TaggedRow] = deque()  # read, but not yet part of a block

        def text_rows() -> Iterator[TextRow]:
            for line_number, row in _tagged_rows(_reader(source, file), file, findings):
                pending.append(row)
                yield line_number, [" ".join(row.words).replace("\n", " ")], True, True

        must_show_tags = file == 0
        for block in blocks_of(text_rows(), file):
            payload = [pending.popleft() for _ in range(len(block))]
            if must_show_tags:
                findings.notes.append((file, _first_tags_note(payload[0])))
                must_show_tags = False
            yield dataclasses.replace(block, payload=payload)

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        tag_ids: dict[tuple[str, str], int] = {}  # by the tag, and how it was written
        with array_writer(to) as append:
            for split, block in blocks:
                sentences = split_words(tokenizer, [row.words for row in block.payload])
                for pieces, row in zip(sentences, block.payload, strict=True):
                    tags = zip(row.tags, row.written_tags, strict=True)
                    word_tags = [tag_ids.setdefault(tag, len(tag_ids)) for tag in tags]
                    first_pieces = np.cumsum(pieces.sizes) - pieces.sizes
                    piece_tags = np.full(len(pieces.ids), NO_TARGET)
                    piece_tags[first_pieces] = word_tags
                    append(f"{split}.pieces", pieces.ids)
                    append(f"{split}.tags", piece_tags)
                    append(f"{split}.lengths", [len(pieces.ids)])
        (to / _TAG_NAMES_FILE).write_bytes(json.dumps(list(tag_ids)).encode())

    def load(
        self, source: Source, sides: Sequence[Side], folder: Path, split: str
    ) -> TaggedText | None:
        lengths = mapped(folder / f"{split}.lengths")
        if len(lengths) == 0:
            return None
        tag_names = json.loads((folder / _TAG_NAMES_FILE).read_bytes())
        return TaggedText(
            source=source,
            pieces=mapped(folder / f"{split}.pieces"),
            tags=mapped(folder / f"{split}.tags"),
            lengths=lengths,
            names=[name for name, _ in tag_names],
            written_names=[written for _, written in tag_names],
        )

    def size(self, source: Source, side: Side, encoded: object) -> tuple[str, float]:
        return "sentences", len(side.lengths)


def _is_dictionary(layout: FileLayout, lines: Sequence[str]) -> bool:
    """Whether most of its first lines have a "tag" of their own, as in another task's word list."""
    return len(layout.labels) > max(_FEW_TAGS, len(lines[:HEAD_LINES]) / 2)


def _reader(source: Source, file: int) -> TaggedFile:
    return reader_for(source.paths[file], source.file_layout(file))


def _first_tags_note(row: TaggedRow) -> str:
    """Show how the file was read, so that a wrong column is noticed."""
    tagged_words = [f"{word}/{tag}" for word, tag in zip(row.words, row.tags, strict=True)]
    return "first tags: " + " ".join(tagged_words[:_SHOWN_WORDS])


def _count_tags(reader: TaggedFile) -> Counter[str]:
    counts: Counter[str] = Counter()
    for sentence in reader.sentences():
        for tag, line_number in zip(sentence.tags, sentence.line_numbers, strict=True):
            if line_number not in sentence.faults:
                counts[tag] += 1
    return counts


def _tagged_rows(
    reader: TaggedFile, file: int, findings: Findings
) -> Iterator[tuple[int, TaggedRow]]:
    """Yield each sentence with its first line's number. A few bad lines are left out."""
    # Only the whole file shows whether its tags mark spans, so it is read twice.
    counts = _count_tags(reader)
    # A key of FEATS or MISC reads as O where it is absent.
    if isinstance(reader, ConllU) and set(counts) == {OUTSIDE}:
        raise DataError(f"no word of {reader.path} has what --columns names. Check its spelling.")
    spelling = find_spelling(counts)

    bad_rows = BadRows(reader.path, file, findings, _ADVICE)
    rewritten_tags = 0
    for sentence in reader.sentences():
        if not sentence.is_annotated:
            findings.drop("texts that their annotator has skipped or rejected")
            continue
        findings.drop("spans that overlap a longer one", sentence.nested_spans)
        faults = _tag_faults(sentence, spelling) | sentence.faults
        for line_number, fault in sorted(faults.items()):
            bad_rows.drop(line_number, fault, sentence.lines[line_number])
        bad_rows.good += len(set(sentence.line_numbers) - faults.keys())

        row = _sound_row(sentence, faults, spelling)
        if row.words:
            for tag, written_tag in zip(row.tags, row.written_tags, strict=True):
                if tag != written_tag:
                    rewritten_tags += 1
            yield sentence.line_numbers[0], row
    bad_rows.check()
    if not bad_rows.good:
        raise DataError(f"{reader.path} has no tagged word.")
    if rewritten_tags and spelling and spelling.has_letters:
        findings.notes.append((file, f"{rewritten_tags:,} tag(s) are rewritten as BIO"))


def _tag_faults(sentence: Sentence, spelling: Spelling | None) -> dict[int, str]:
    """Find the lines with a missing tag, or with a stray one among those of spans."""
    faults = {}
    for tag, line_number in zip(sentence.tags, sentence.line_numbers, strict=True):
        is_sound = spelling.parse(tag) if spelling else tag
        if not is_sound:
            faults[line_number] = "a tag unlike those of spans" if tag else "a word without a tag"
    return faults


def _sound_row(
    sentence: Sentence, bad_lines: Collection[int], spelling: Spelling | None
) -> TaggedRow:
    words = []
    tags = []
    for word, tag, number in zip(sentence.words, sentence.tags, sentence.line_numbers, strict=True):
        if number not in bad_lines:
            words.append(word)
            tags.append(tag or OUTSIDE)
    return TaggedRow(words, spelling.to_bio(tags) if spelling else tags, tags)
