"""What a new classifier takes from its training rows: its labels, epochs and window length."""

import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from xlm.classify.data import LabelFormat, Labelled, classes_of
from xlm.classify.labels import plain_label
from xlm.classify.options import ClassifyOptions
from xlm.config import TrainOptions
from xlm.data.dataset import Corpus
from xlm.data.iterators import Ids
from xlm.errors import DataError
from xlm.tasks.defaults import Data
from xlm.tasks.lengths import LONGEST_ROW, fitted_length
from xlm.text.splitters import Frame

_USUAL_CONTEXT = 512  # BERT's. A new model's windows grow up to this, which a laptop trains on.

# A column with over 20 values, each on under 2 rows on average, holds texts or ids, and no labels.
_MOST_UNQUESTIONED_LABELS = 20
_FEWEST_ROWS_PER_LABEL = 2
_SHOWN_LABELS = 12  # so that a message stays on a line or two


def default_epochs(rows: int) -> int:
    """Ten epochs for up to 500 rows, halving for four times as many, down to BERT's three."""
    return round(min(10, max(3, 10 * math.sqrt(500 / rows))))


def text_length(options: TrainOptions, data: Data, text_count: int) -> int:
    """Return the default --bptt-len: enough for the training rows, as far as the model can read."""
    frame = data.tokenizer.splitter.frame or Frame()
    # Where a model has no special tokens of its own, one <eos> stands in.
    special_tokens = max(1, len(frame.opening)) + max(1, len(frame.closing))
    special_tokens += (text_count - 1) * max(1, len(frame.between))

    def length_in(context: int) -> int:
        return (context - special_tokens) // text_count

    length = options.bptt_len
    most = length_in(_USUAL_CONTEXT)
    if data.context:
        most = length_in(min(data.context, LONGEST_ROW))
        length = min(length, length_in(data.context))
        # The model can read this much already, and short rows are not padded to it.
        if "+" not in options.task:
            length = max(length, length_in(min(data.context, _USUAL_CONTEXT)))
    row_lengths = np.concatenate([row_lengths_of(table) for table in labelled_tables(data.train)])
    return fitted_length(np.ceil(row_lengths / text_count).astype(int), length, most)


def row_lengths_of(table: Labelled) -> Ids:
    """Return how many tokens each row's texts have together."""
    lengths: Ids = np.sum([side.lengths for side in table.texts], axis=0)
    return lengths


def labelled_tables(corpus: Corpus) -> list[Labelled]:
    return [table for _, table in corpus.encoded(LabelFormat.layout)]


def labels_of(tables: Sequence[Labelled], init: TrainOptions | None) -> tuple[str, ...]:
    """Return the labels for a run without --labels."""
    names = classes_of(tables)
    row_count = sum(len(table.ids) for table in tables)
    plain_names = set(map(plain_label, names))
    if isinstance(init, ClassifyOptions) and plain_names <= set(map(plain_label, init.labels)):
        labels = list(init.labels)  # so that the trained head can be reused
    else:
        # Numbers go last, and by their length first, so that 9 comes before 10.
        labels = sorted(names, key=lambda name: (len(name) if name.isdecimal() else 0, name))

    most_labels = max(_MOST_UNQUESTIONED_LABELS, row_count // _FEWEST_ROWS_PER_LABEL)
    if len(labels) < 2 or len(names) > most_labels:
        raise DataError(
            f"the {row_count:,} rows of --train have {len(names):,} different label(s): "
            f"{listed_labels(labels)}. Is that the right column? Name it last in --columns."
        )
    _refuse_look_alikes(labels)
    return tuple(labels)


def _refuse_look_alikes(labels: Sequence[str]) -> None:
    """`Past.` beside `past` is most likely a slip, and would be learnt as a class of its own."""
    first_spellings: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(". ")
        first_spelling = first_spellings.setdefault(plain, label)
        if first_spelling != label:
            raise DataError(
                f"--train has both the labels {first_spelling!r} and {label!r}. Write them alike "
                "or, if they do differ, name all labels with --labels."
            )


def listed_labels(labels: Sequence[str]) -> str:
    text = ", ".join(labels[:_SHOWN_LABELS])
    if len(labels) > _SHOWN_LABELS:
        text += ", …"
    return text
