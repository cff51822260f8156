"""The data format of tagged sentences. The cache has each word's tag at its first piece."""

import dataclasses
import json
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from xlm.data.arrays import Side, array_writer, mapped
from xlm.data.blocks import Block, Findings, TextRow, blocks_of
from xlm.data.file_names import suffix_language
from xlm.data.files import unpacked_name
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.iterators import Ids
from xlm.data.languages import UNDETERMINED
from xlm.data.layout import FileLayout
from xlm.errors import DataError, OptionError
from xlm.inference.words import split_words
from xlm.sample import sample_tagged
from xlm.tag.files import ConllU, Sentence, TaggedFile, reader_for
from xlm.tag.sniff import SUFFIXES, sniff_tagged
from xlm.tag.spans import OUTSIDE, in_span, is_span_tag, mark_spans, to_bio
from xlm.tasks.batch import NO_TARGET
from xlm.text.tokenizer import Tokenizer

_SAMPLE_SENTENCES = 1500  # the built-in sample's: enough to learn its grammar's names
_SHOWN_WORDS = 8  # with their tags, they fit on one line of the run's header
_TREEBANK_NAME = re.compile(r"([a-z]{2,3})_\w+-ud-")  # as in yo_ytb-ud-test.conllu
_TAG_NAMES_FILE = "tags.json"


@dataclasses.dataclass(frozen=True)
class TaggedText:
    """One split of a source, as the cache has it."""

    source: Source
    pieces: Ids  # of all sentences in turn
    tags: Ids  # an index into `names` at each word's first piece, and NO_TARGET at the others
    lengths: Ids  # each sentence's pieces
    names: list[str]  # the tags of all splits, in order of first occurrence

    def counts(self) -> Counter[str]:
        """Return how many words have each of the tags that this split uses."""
        word_tags = self.tags[self.tags != NO_TARGET]
        counts: Counter[str] = Counter()
        for index, count in enumerate(np.bincount(word_tags).tolist()):
            if count:
                counts[self.names[index]] = count
        return counts


def open_tagged(
    path: Path, options: ReadOptions, labels: Collection[str] | None = None
) -> TaggedFile | None:
    """Return the file's reader, or None for other text. `labels` are a trained tagger's."""
    layout = sniff_tagged(path, options, labels)
    if layout is None:
        return None
    return reader_for(path, layout)


class TagFormat(DataFormat):
    """A row's side is its words, joined by spaces. Its payload is the words and their tags."""

    layout = "tagged"
    has_fields = True
    marks_tokens = True

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        if len(options.column_names) > 2:
            raise OptionError("for tagging, --columns takes the tags' column, or WORDS TAGS.")
        if options.stored_readings(path, [self.layout]) or sniff_tagged(path, options):
            return Claim.BY_CONTENT
        return Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        name = unpacked_name(path)
        # The suffix of train.yo.bio is no language, though it looks like one.
        if name.suffix.lower() in SUFFIXES and language in (UNDETERMINED, name.suffix[1:]):
            language = _language_in_stem(name.stem)
        return Source((language,), self.layout, ((path,),), options, self)

    def sniff(self, source: Source, path: Path) -> FileLayout:
        layout = sniff_tagged(path, source.options)
        assert layout is not None  # or the file would not have been claimed
        return layout

    def digest(self, source: Source) -> list[object]:
        return [_reader(source, file).stored_name for file in range(len(source.paths))]

    def sample(self) -> dict[str, str]:
        sentences = []
        for sentence in sample_tagged(_SAMPLE_SENTENCES, seed=5):
            sentences.append("".join(f"{word} {tag}\n" for word, tag in sentence))
        return {"en=synthetic.conll": "\n".join(sentences)}

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        reader = _reader(source, file)
        # Only the whole file shows whether its tags mark spans, so it is read twice.
        has_spans = mark_spans(_checked_tags(reader))
        must_show_tags = file == 0
        rewritten_tags = 0
        for block, sentences in _blocks_with_sentences(reader, file):
            payload = []
            for sentence in sentences:
                tags = to_bio(sentence.tags) if has_spans else sentence.tags
                if tags != sentence.tags:
                    rewritten_tags += _count_differences(tags, sentence.tags)
                payload.append((sentence.words, tags))
                if must_show_tags:
                    findings.notes.append((file, _first_tags_note(sentence.words, tags)))
                    must_show_tags = False
            yield dataclasses.replace(block, payload=payload)
        if rewritten_tags:
            findings.notes.append((file, f"{rewritten_tags:,} tag(s) are rewritten as BIO"))

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        tag_ids: dict[str, int] = {}
        with array_writer(to) as append:
            for split, block in blocks:
                sentences = split_words(tokenizer, [words for words, _ in block.payload])
                for pieces, (_, tags) in zip(sentences, block.payload, strict=True):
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
        return TaggedText(
            source=source,
            pieces=mapped(folder / f"{split}.pieces"),
            tags=mapped(folder / f"{split}.tags"),
            lengths=lengths,
            names=json.loads((folder / _TAG_NAMES_FILE).read_bytes()),
        )

    def size(self, source: Source, side: Side, encoded: object) -> tuple[str, float]:
        return "sentences", len(side.lengths)


def _language_in_stem(stem: str) -> str:
    """Return the language of yo_ytb-ud-test or of train.yo."""
    treebank = _TREEBANK_NAME.match(stem)
    code = treebank[1] if treebank else Path(stem).suffix.removeprefix(".")
    return suffix_language(code) or UNDETERMINED


def _reader(source: Source, file: int) -> TaggedFile:
    return reader_for(source.paths[file], source.file_layout(file))


def _blocks_with_sentences(reader: TaggedFile, file: int) -> Iterator[tuple[Block, list[Sentence]]]:
    """Yield the file's text in blocks, each with the sentences that are its rows."""
    pending: deque[Sentence] = deque()  # read, but not yet part of a block

    def rows() -> Iterator[TextRow]:
        for sentence in reader.sentences():
            if sentence.words:
                pending.append(sentence)
                text = " ".join(sentence.words).replace("\n", " ")
                yield sentence.line_numbers[0], [text], True, True

    for block in blocks_of(rows(), file):
        yield block, [pending.popleft() for _ in range(len(block))]


def _count_differences(tags: Sequence[str], other_tags: Sequence[str]) -> int:
    return sum(tag != other for tag, other in zip(tags, other_tags, strict=True))


def _first_tags_note(words: Sequence[str], tags: Sequence[str]) -> str:
    """Show how the file was read, so that a wrong column is noticed."""
    tagged_words = [f"{word}/{tag}" for word, tag in zip(words, tags, strict=True)]
    return "first tags: " + " ".join(tagged_words[:_SHOWN_WORDS])


def _checked_tags(reader: TaggedFile) -> set[str]:
    """Return the tags that the file uses. Raise for a missing tag, or a stray one among BIO."""
    counts: Counter[str] = Counter()
    first_lines: dict[str, int] = {}
    for sentence in reader.sentences():
        counts.update(sentence.tags)
        for tag, line_number in zip(sentence.tags, sentence.line_numbers, strict=True):
            first_lines.setdefault(tag, line_number)

    if not counts:
        raise DataError(f"{reader.path} has no tagged word.")
    if "" in counts:
        raise reader.error(
            first_lines[""],
            "a word has no tag. If the tags are in another column, name it with --columns.",
        )
    stray_tag = _stray_tag(counts)
    if stray_tag:
        raise reader.error(
            first_lines[stray_tag],
            f"{stray_tag[:40]!r} is not O, B-TYPE or I-TYPE, as the other tags are.",
        )
    # A key of FEATS or MISC reads as O where it is absent.
    if isinstance(reader, ConllU) and set(counts) == {OUTSIDE}:
        raise DataError(f"no word of {reader.path} has what --columns names. Check its spelling.")
    return set(counts)


def _stray_tag(counts: Counter[str]) -> str | None:
    """Return the first tag that is not BIO, such as 0 for O, if the file is mainly BIO."""
    other_tags = []
    other_words = 0
    words_in_spans = 0
    for tag, count in counts.items():
        if not is_span_tag(tag):
            other_tags.append(tag)
            other_words += count
        elif in_span(tag) and "-" in tag:  # a bare B or I may be a part of speech
            words_in_spans += count
    if other_tags and words_in_spans >= other_words:
        return other_tags[0]
    return None
