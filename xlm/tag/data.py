"""The data format of tagged sentences. The cache has each word's tag at its first piece."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from xlm.data.arrays import Side, array_writer, mapped
from xlm.data.blocks import Block, Findings, TextRow, blocks_of
from xlm.data.converters import CONLLU
from xlm.data.file_names import suffix_language
from xlm.data.files import file_type, unpacked_name
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.iterators import Ids
from xlm.data.languages import UNDETERMINED
from xlm.data.layout import FileLayout
from xlm.data.sniff import is_json, sniff_text
from xlm.errors import DataError, OptionError
from xlm.inference.words import split_words
from xlm.sample import sample_tagged
from xlm.tag.conll import SUFFIXES, Conll, sniff_conll
from xlm.tag.files import ConllU, JsonLines, TaggedFile, sniff_json_lines
from xlm.tag.spans import in_span, mark_spans, to_bio
from xlm.tasks.batch import NO_TARGET
from xlm.text.tokenizer import Tokenizer

_SAMPLE_SENTENCES = 1500
_SHOWN_WORDS = 8


@dataclasses.dataclass(frozen=True)
class TaggedText:
    source: Source
    pieces: Ids
    tags: Ids  # an index into `names` at each word's first piece, and NO_TARGET at the others
    lengths: Ids  # each sentence's pieces
    names: list[str]

    def counts(self) -> Counter[str]:
        counts = np.bincount(self.tags[self.tags >= 0], minlength=len(self.names)).tolist()
        return +Counter(dict(zip(self.names, counts, strict=True)))


def sniff_tagged(
    path: Path, options: ReadOptions, labels: Collection[str] | None = None
) -> FileLayout | None:
    """Return the file's layout, or None for other text. `labels` are a trained tagger's."""
    layout = sniff_text(path, options.encoding)
    asked = options.column_names
    if layout.converter == CONLLU or file_type(path) == ".conllu":
        return dataclasses.replace(layout, converter=CONLLU, fields=tuple(asked))
    if is_json(path, options.encoding):
        return sniff_json_lines(path, layout, asked, needs_tags=labels is None)
    if layout.converter:
        return None
    return sniff_conll(path, layout, asked, labels)


def _tagged_file(path: Path, layout: FileLayout) -> TaggedFile:
    if layout.converter == CONLLU:
        return ConllU(path, layout)
    if layout.is_json:
        return JsonLines(path, layout)
    return Conll(path, layout)


def open_tagged(
    path: Path, options: ReadOptions, labels: Collection[str] | None = None
) -> TaggedFile | None:
    """Return the file's reader, or None for other text."""
    layout = sniff_tagged(path, options, labels)
    return _tagged_file(path, layout) if layout else None


class TagFormat(DataFormat):
    """A row's side is its words, joined by spaces. Its payload is the words and their tags."""

    layout = "tagged"
    has_fields = marks_tokens = True

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        if len(options.column_names) > 2:
            raise OptionError("for tagging, --columns takes the tags' column, or WORDS TAGS.")
        is_tagged = options.stored_readings(path, [self.layout]) or sniff_tagged(path, options)
        return Claim.BY_CONTENT if is_tagged else Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        name = unpacked_name(path)
        # The suffix of train.yo.bio is no language, though it looks like one.
        if name.suffix.lower() in SUFFIXES and language in (UNDETERMINED, name.suffix[1:]):
            treebank = re.match(r"([a-z]{2,3})_\w+-ud-", name.name)
            written = treebank[1] if treebank else Path(name.stem).suffix[1:]
            language = suffix_language(written) or UNDETERMINED
        return Source((language,), self.layout, ((path,),), options, self)

    def sniff(self, source: Source, path: Path) -> FileLayout:
        layout = sniff_tagged(path, source.options)
        assert layout is not None  # or the file would not have been claimed
        return layout

    def digest(self, source: Source) -> list[object]:
        """Checkpoints hash the names of the readers' classes, so never rename one."""
        names: list[object] = []
        for file, path in enumerate(source.paths):
            names.append(type(_tagged_file(path, source.file_layout(file))).__name__)
        return names

    def sample(self) -> dict[str, str]:
        sentences = sample_tagged(_SAMPLE_SENTENCES, seed=5)
        blocks = ("".join(f"{word} {tag}\n" for word, tag in each) for each in sentences)
        return {"en=synthetic.conll": "\n".join(blocks)}

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        tagged = _tagged_file(source.paths[file], source.file_layout(file))
        has_spans, converted = _check_tags(tagged), 0
        payloads: list[tuple[list[str], list[str]]] = []

        def rows() -> Iterator[TextRow]:
            nonlocal converted
            for each in (each for each in tagged.sentences() if each.words):
                payloads.append((each.words, to_bio(each.tags) if has_spans else each.tags))
                converted += sum(map(str.__ne__, each.tags, payloads[-1][1]))
                yield each.numbers[0], [" ".join(each.words).replace("\n", " ")], True, True

        for number, block in enumerate(blocks_of(rows(), file)):
            if not number and not file:
                shown = list(zip(*payloads[0], strict=True))[:_SHOWN_WORDS]
                findings.notes.append((file, "first tags: " + " ".join(map("/".join, shown))))
            yield dataclasses.replace(block, payload=payloads[: len(block)])
            del payloads[: len(block)]
        if converted:
            findings.notes.append((file, f"{converted:,} tag(s) are rewritten as BIO"))

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        id_of: dict[str, int] = {}
        with array_writer(to) as append:
            for split, block in blocks:
                found = split_words(tokenizer, [words for words, _ in block.payload])
                for pieces, (_, tags) in zip(found, block.payload, strict=True):
                    marks = np.full(len(pieces.ids), NO_TARGET)
                    firsts = np.cumsum(pieces.sizes) - pieces.sizes
                    marks[firsts] = [id_of.setdefault(tag, len(id_of)) for tag in tags]
                    append(f"{split}.pieces", pieces.ids)
                    append(f"{split}.tags", marks)
                    append(f"{split}.lengths", [len(marks)])
        (to / "tags.json").write_bytes(json.dumps(list(id_of)).encode())

    def load(
        self, source: Source, sides: Sequence[Side], folder: Path, split: str
    ) -> TaggedText | None:
        pieces, tags, lengths = (
            mapped(folder / f"{split}.{n}") for n in ("pieces", "tags", "lengths")
        )
        names = json.loads((folder / "tags.json").read_bytes())
        return TaggedText(source, pieces, tags, lengths, names) if len(lengths) else None

    def size(self, source: Source, side: Side, encoded: object) -> tuple[str, float]:
        return "sentences", len(side.lengths)


def _check_tags(file: TaggedFile) -> bool:
    """Return whether the file's tags mark spans. Raise for a missing tag, or a stray one in BIO."""
    counts, first_line = Counter[str](), dict[str, int]()
    for sentence in file.sentences():
        counts.update(sentence.tags)
        for tag, number in zip(sentence.tags, sentence.numbers, strict=True):
            first_line.setdefault(tag, number)
    if "" in counts:
        advice = "If the tags are in another column, name it with --columns."
        raise file.error(first_line[""], f"a word has no tag. {advice}")
    strays = [tag for tag in counts if tag != "O" and not in_span(tag)]
    typed = sum(count for tag, count in counts.items() if in_span(tag) and "-" in tag)
    if typed >= sum(counts[tag] for tag in strays) > 0:
        fault = f"{strays[0][:40]!r} is not O, B-TYPE or I-TYPE, as the other tags are."
        raise file.error(first_line[strays[0]], fault)
    if isinstance(file, ConllU) and {*counts} == {"O"}:
        raise DataError(f"no word of {file.path} has what --columns names. Check its spelling.")
    if not counts:
        raise DataError(f"{file.path} has no tagged word.")
    return mark_spans(counts)
