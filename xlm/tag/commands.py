"""What `xlm generate --input` does with files of words: it writes them again, with their tags."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from xlm.config import GenerateOptions
from xlm.data.blocks import BadRows, Findings
from xlm.data.formats import ReadOptions
from xlm.data.tagged.rows import ConllU, conllu_column
from xlm.data.tagged.schemes import UPOS, find_scheme, find_spelling
from xlm.data.tagged.sentence import Sentence, TaggedFile
from xlm.errors import DataError
from xlm.tag.data import open_tagged
from xlm.tag.task import Tagger
from xlm.tasks.batch import Output

log = logging.getLogger(__name__)

_TAG_COLUMN_NUMBERS = ("5", "6", "8")  # CoNLL-U's XPOS, FEATS and DEPREL
_SENTENCES_AT_ONCE = 512  # enough to sort into batches of similar length, and quick to first output
_SCHEME_SENTENCES = 500  # enough to have spans of every length


def tag_files(
    tagger: Tagger,
    paths: Sequence[Path],
    encoding: str | None,
    options: GenerateOptions,
    columns: Sequence[str] = (),
) -> Iterator[tuple[Output, str]] | None:
    """Return each sentence's output and its tagged lines, or None for texts that are not split."""
    files = []
    plain_paths = []
    for path in paths:
        file = _open_input(tagger, path, ReadOptions(columns=tuple(columns), encoding=encoding))
        if file:
            files.append(file)
        else:
            plain_paths.append(path)
    if not files:
        return None
    if plain_paths:
        raise DataError(
            f'{plain_paths[0]} is neither CoNLL nor JSON Lines with a list "words". Give plain '
            "sentences, one a line, in an --input of their own."
        )
    return _tagged_sentences(tagger, files, options)


# Reading


def _open_input(tagger: Tagger, path: Path, reading: ReadOptions) -> TaggedFile | None:
    """Read the columns that the user names, or else those of training, if the file has them."""
    file = open_tagged(path, reading, tagger.labels)
    trained = ReadOptions(columns=tagger.options.columns).column_names
    if isinstance(file, ConllU):
        fields = reading.column_names or _conllu_fields(tagger, file, trained)
        return _conllu_at(file, fields, tagger.has_spans)
    # The words of another file may well stand in a column of another number.
    if trained and not reading.columns and not any(map(str.isdecimal, trained[:-1])):
        with suppress(DataError):
            as_trained = dataclasses.replace(reading, columns=tuple(trained))
            return open_tagged(path, as_trained, tagger.labels) or file
    return file


def _conllu_at(file: ConllU, fields: Sequence[str], has_spans: bool) -> ConllU:
    layout = dataclasses.replace(file.layout, fields=tuple(fields), extras={"has_spans": has_spans})
    return ConllU(file.path, layout)


def _conllu_fields(tagger: Tagger, file: ConllU, trained: Sequence[str]) -> Sequence[str]:
    """Return where the tags go in CoNLL-U: a column or a key, perhaps after the words' column."""
    are_upos = UPOS.issuperset(tagger.labels)
    if trained:
        # The columns of training may have been those of some other format.
        is_from_conllu = any("conllu" in spec.lower() for spec in tagger.options.train)
        if is_from_conllu or _has_labels(_conllu_at(file, trained, False), tagger.labels):
            return trained
        name = trained[-1]
        if name.isdecimal():
            is_a_place = name in _TAG_COLUMN_NUMBERS and not are_upos
        else:
            is_a_place = conllu_column(name) is not None or not are_upos
        if is_a_place:
            return [name]
    if are_upos:
        return ["upos"]
    return ["NER" if tagger.has_spans else "xpos"]


def _has_labels(file: ConllU, labels: Sequence[str]) -> bool:
    """Whether most of the tags that the file has are the model's."""
    counts: Counter[str] = Counter()
    for sentence in itertools.islice(file.sentences(), _SCHEME_SENTENCES):
        counts.update(filter(None, sentence.tags))
    return 2 * sum(counts[label] for label in labels) > counts.total()


class _Input:
    """A file to tag. Making one reads it, so that a file that is misread fails early."""

    def __init__(self, file: TaggedFile) -> None:
        self.file = file
        self.sentence_count = 0
        findings = Findings()
        bad_rows = BadRows(file.path, 0, findings, "Repair them.")
        tag_counts: Counter[str] = Counter()
        gold_sentences: list[list[str]] = []
        for sentence in file.sentences():
            self.sentence_count += 1
            tag_counts.update(sentence.tags)
            if len(gold_sentences) < _SCHEME_SENTENCES:
                gold_sentences.append(sentence.tags)
            # A word is tagged even if its line has no sound tag.
            for number in sorted(sentence.faults.keys() - sentence.line_numbers):
                bad_rows.drop(
                    number, f"{sentence.faults[number]}, so no tag", sentence.lines[number]
                )
            bad_rows.good += len(set(sentence.line_numbers))
        bad_rows.check()
        for line in findings.describe(str(file.path), [file.path]):
            log.info("%s", line)

        self._spelling = find_spelling(tag_counts)
        self._scheme = self._spelling and find_scheme(gold_sentences, self._spelling)

    def like_gold(self, bio_tags: list[str]) -> list[str]:
        """Write tags as the file writes its own, so that the two columns can be compared."""
        if self._spelling and self._scheme:
            return self._scheme.write(bio_tags, self._spelling)
        return bio_tags


# Writing


def _tagged_sentences(
    tagger: Tagger, files: Sequence[TaggedFile], options: GenerateOptions
) -> Iterator[tuple[Output, str]]:
    inputs = [_Input(file) for file in files]
    count = sum(source.sentence_count for source in inputs)
    bar = tqdm(_sentences(inputs), total=count, unit="sentence", disable=None, delay=2, leave=False)
    unread = iter(bar)
    while True:
        chunk = list(itertools.islice(unread, _SENTENCES_AT_ONCE))
        if not chunk:
            return
        results = tagger.tag([sentence.words for _, sentence in chunk], options)
        for (source, sentence), tagged in zip(chunk, results, strict=True):
            tags = source.like_gold(tagged.tags) if tagger.is_bio else tagged.tags
            yield tagged.output(), source.file.with_tags(sentence, tags)


def _sentences(inputs: Sequence[_Input]) -> Iterator[tuple[_Input, Sentence]]:
    for source in inputs:
        for sentence in source.file.sentences():
            yield source, sentence
