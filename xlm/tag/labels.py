"""A tagger's set of labels, and how a file's tags are named in it."""

from collections.abc import Collection, Sequence

from xlm.config import TrainOptions
from xlm.data.dataset import Corpus
from xlm.data.tagged.columns import names_entities
from xlm.data.tagged.schemes import OUTSIDE, are_bio, spelling_of_labels
from xlm.errors import DataError, listed
from xlm.tag.data import TagFormat, TaggedText

# A column with over 50 values, each on under 8 words on average, holds words or ids, and no tags.
_MOST_UNQUESTIONED_TAGS = 50
_FEWEST_WORDS_PER_TAG = 8
_SHOWN_TAGS = 12  # enough to recognise such a column


def tagged_texts(corpus: Corpus) -> list[TaggedText]:
    return [text for _, text in corpus.encoded(TagFormat.layout)]


def labels_of(
    texts: Sequence[TaggedText], init: TrainOptions | None, has_columns: bool
) -> tuple[str, ...]:
    """Return the labels for a run without --labels."""
    tags = set()
    written_tags = set()
    word_count = 0
    for text in texts:
        tags.update(text.names)
        written_tags.update(text.written_names)
        word_count += text.counts().total()
    if init and "tag" in init.task.split("+"):
        init_tags = tags if are_bio(init.labels) else written_tags
        if init_tags <= set(init.labels):
            return init.labels  # so that the trained head can be reused

    # Bare types, such as PERSON, say nothing that letters could add to.
    spelling = spelling_of_labels(written_tags)
    if spelling and not spelling.has_letters:
        tags = written_tags
    labels = _in_label_order(tags)
    most_tags = max(_MOST_UNQUESTIONED_TAGS, word_count // _FEWEST_WORDS_PER_TAG)
    are_too_many = len(labels) > most_tags and not has_columns and not are_bio(labels)
    if len(labels) < 2 or are_too_many:
        raise DataError(
            f"the {word_count:,} words of --train have {len(labels):,} different tag(s): "
            f"{listed(labels, _SHOWN_TAGS)}. Is that the right column? Name it with --columns."
        )
    if all(map(str.isdecimal, labels)):
        _refuse_numbered_entities(texts, labels)
    return tuple(labels)


def _refuse_numbered_entities(texts: Sequence[TaggedText], labels: Sequence[str]) -> None:
    """Hugging Face's `ner_tags` are indices of BIO tags. Only their names give spans."""
    for text in texts:
        layout = text.source.file_layout(0)
        names = layout.fields[-1:]
        if layout.header:
            names = layout.header[layout.columns[-1] :][:1]
        if any(map(names_entities, names)):
            raise DataError(
                f"the tags in {names[0]} of {text.source.name} are numbers. Name them in order, as "
                "in --labels O B-PER I-PER …, or keep them as plain classes with --labels "
                f"{' '.join(labels[:_SHOWN_TAGS])}."
            )


def _in_label_order(tags: Collection[str]) -> list[str]:
    if are_bio(tags):
        # O, B-LOC, I-LOC, B-PER, I-PER
        return sorted(tags, key=lambda tag: (tag != OUTSIDE, tag[1:], tag[0]))
    # Numbers go last, and by their length first, so that 9 comes before 10.
    return sorted(tags, key=lambda tag: (len(tag) if tag.isdecimal() else 0, tag))


def named_by_labels(tags: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Read the tags as indices into `labels` if all are, as in Hugging Face's data sets.

    Otherwise spans' tags get the labels' capitals, since one file's B-per is another's B-PER.
    """
    if all(tag.isdecimal() and tag not in labels and int(tag) < len(labels) for tag in tags):
        return [labels[int(tag)] for tag in tags]
    if not are_bio(labels):
        return list(tags)
    spellings = {label.lower(): label for label in labels} | {label: label for label in labels}
    return [spellings.get(tag) or spellings.get(tag.lower(), tag) for tag in tags]
