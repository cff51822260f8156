"""What `xlm generate --input` does with files of words: it writes them again, with their tags."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from xlm.config import GenerateOptions
from xlm.data.formats import ReadOptions
from xlm.data.sniff import is_json
from xlm.errors import DataError
from xlm.tag.data import open_tagged
from xlm.tag.files import Sentence, TaggedFile
from xlm.tag.task import Tagger
from xlm.tasks.batch import Output

# The parts of speech of Universal Dependencies.
_UPOS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X"
_TAG_COLUMN_NUMBERS = ("5", "6", "8")  # CoNLL-U's XPOS, FEATS and DEPREL
_SENTENCES_AT_ONCE = 512  # enough to sort into batches of similar length, and quick to first output


def tag_files(
    tagger: Tagger, paths: Sequence[Path], encoding: str | None, options: GenerateOptions
) -> Iterator[tuple[Output, str]] | None:
    """Return each sentence's output and its tagged lines, or None for one sentence a line."""
    files = []
    plain_paths = []
    for path in paths:
        file = open_tagged(path, ReadOptions(encoding=encoding), tagger.labels)
        if file:
            files.append(file)
        else:
            plain_paths.append(path)
    if not plain_paths:
        return _tagged_sentences(tagger, files, options)
    if files or is_json(plain_paths[0], encoding):
        raise DataError(
            f'{plain_paths[0]} is neither CoNLL nor JSON Lines with a list "words". Give plain '
            "sentences, one a line, in an --input of their own."
        )
    return None


def _tagged_sentences(
    tagger: Tagger, files: Sequence[TaggedFile], options: GenerateOptions
) -> Iterator[tuple[Output, str]]:
    count = sum(1 for _ in _sentences(files))  # so that a bad line fails early
    bar = tqdm(_sentences(files), total=count, unit="sentence", disable=None, delay=2, leave=False)
    unread = iter(bar)
    column = _conllu_column(tagger)
    while True:
        chunk = list(itertools.islice(unread, _SENTENCES_AT_ONCE))
        if not chunk:
            return
        results = tagger.tag([sentence.words for _, sentence in chunk], options)
        for (file, sentence), tagged in zip(chunk, results, strict=True):
            yield tagged.output(), file.with_tags(sentence, tagged.tags, column)


def _sentences(files: Sequence[TaggedFile]) -> Iterator[tuple[TaggedFile, Sentence]]:
    for file in files:
        for sentence in file.sentences():
            yield file, sentence


def _conllu_column(tagger: Tagger) -> str:
    """Return where the tags go in CoNLL-U: a column, or else a key in MISC."""
    if set(tagger.labels) <= set(_UPOS.split()):
        return "upos"
    trained_columns = ReadOptions(columns=tagger.options.columns).column_names
    if trained_columns:
        name = trained_columns[-1]
        # Any other number was a column of some other format.
        if name.isidentifier() or name in _TAG_COLUMN_NUMBERS:
            return name
    return "NER" if tagger.has_spans else "xpos"
