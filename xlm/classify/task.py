"""Sequence classification of a text or of a pair of texts.

The classification head matches that of transformers for the architecture, so it can be exported.
"""

import dataclasses
import operator
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from xlm.classify.data import LabelFormat, Labelled
from xlm.classify.options import ClassifyOptions
from xlm.config import GenerateOptions, TrainOptions
from xlm.data.dataset import Corpus
from xlm.data.iterators import BucketIterator, Spans
from xlm.errors import DataError, OptionError, warn
from xlm.metrics.base import ACCURACY, Metric
from xlm.nn.loss import Loss
from xlm.nn.ops import dropout, mean_where, to_device
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import Data
from xlm.tasks.layout import LabelledLayout
from xlm.tasks.masked import split_pair
from xlm.text.tokenizer import MASK

LABEL = "label text"  # the task's job in `generate`
MACRO_F1 = Metric("macro_f1", scale=1, needs="a classifier, and a table with labels")

# Of the head's dense layer. XLM has none, and ModernBERT takes its language-model head's.
_ACTIVATIONS = {"llama": nn.GELU, "gpt2": nn.GELU, "bert": nn.Tanh, "distilbert": nn.ReLU}

# A column with over 20 values, each on under 2 rows on average, holds texts or ids, and no labels.
_MOST_UNQUESTIONED_LABELS = 20
_FEWEST_ROWS_PER_LABEL = 2
# What data sets and spreadsheets write where a row has no label.
_UNLABELLED = {"-1", "-1.0", "-100", "?", "na", "n/a", "nan", "null", "unlabeled", "unlabelled"}
_SHOWN_LABELS = 12  # so that a message stays on a line or two


@dataclasses.dataclass(frozen=True)
class Classified:
    label: str
    probability: float
    probabilities: dict[str, float]  # every label's, the likeliest first

    def output(self) -> Output:
        details = {"probability": self.probability, "probabilities": self.probabilities}
        return Output(self.label, details, kind="label")


class Classifier(Task):
    Options = ClassifyOptions
    options: ClassifyOptions
    data = LabelFormat
    layout_class = LabelledLayout
    metrics = (MACRO_F1,)
    exports_as = "classifier"
    predicts_tokens = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 16,  # in rows, as BERT's authors fine-tune, since each row is one target
        "lines": "sentences",
        "valid_share": 1,
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.labels = self.options.labels
        if len(self.labels) < 2:
            raise OptionError("a classifier needs two or more labels.")
        config = self.transformer.config
        if config.architecture in _ACTIVATIONS:
            self.dense = nn.Linear(config.embed_dim, config.embed_dim)
            self.activation = _ACTIVATIONS[config.architecture]()
        self.output = nn.Linear(config.embed_dim, len(self.labels))

    # Before there is a model

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> None:
        return None

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        assert isinstance(options, ClassifyOptions)
        tables = _labelled_tables(data.train)
        if not tables:
            raise DataError(
                "--task classify needs a table with a text and a label in each row, but --train "
                "names none. Give TSV, CSV or JSON Lines in one language, as in en=train.tsv."
            )
        paired = options.paired
        if paired is None:
            paired = len(tables[0].texts) > 1
        return {"labels": options.labels or _labels_of(tables, init), "paired": paired}

    # What it reads

    def describe(self) -> str:
        subject = "a pair" if self.options.paired else "a text"
        return f"{subject} as one of {_listed(self.labels)}"

    def longest_input(self) -> tuple[int, str]:
        text_count = 2 if self.options.paired else 1
        text_tokens = text_count * self.options.bptt_len
        return text_tokens + self._special_tokens(text_count), "--bptt-len"

    def _special_tokens(self, text_count: int) -> int:
        """Count those in a row of one text or of two."""
        before, after = self.layout.around_sentence()
        return len(before) + (text_count - 1) * len(self.layout.between) + len(after)

    def _longest_text(self, text_count: int) -> int:
        """Return how many tokens of each text of a row are read."""
        if self.options.paired is not None:
            return self.options.bptt_len
        # An imported classifier's training length is unknown, so its texts share its context.
        return (self.context - self._special_tokens(text_count)) // text_count

    def feeds(self, corpus: Corpus) -> list[Feed]:
        return [self._feed(table) for table in _labelled_tables(corpus)]

    def _feed(self, table: Labelled) -> Feed:
        counts = table.counts()
        self._check_table(table, counts)
        longest = self._longest_text(len(table.texts))
        texts = []
        cut_texts = 0
        for side in table.texts:
            texts.append(Spans(side.stream, side.starts, np.minimum(side.lengths, longest)))
            cut_texts += int(np.count_nonzero(side.lengths > longest))
        batches = BucketIterator(*texts, self._targets(table), **self.batching())

        summary = _listed([f"{label} {count:,}" for label, count in counts.most_common()])
        if cut_texts:
            summary += f"; {cut_texts:,} text(s) cut to --bptt-len"
        return Feed(table.source.languages[:1], batches, summary)

    def _check_table(self, table: Labelled, counts: Counter[str]) -> None:
        name = table.source.name
        unknown_labels = [label for label in counts if label not in self.labels]
        if unknown_labels:
            raise DataError(
                f"{name} has the label(s) {_listed(unknown_labels)}, but the model's are "
                f"{_listed(self.labels)}. Correct them, or name all with --labels in a new run."
            )
        text_count = 2 if self.options.paired else 1
        if self.options.paired is not None and len(table.texts) != text_count:
            raise DataError(
                f"{name} has {len(table.texts)} text(s) a row, but the model reads {text_count}. "
                "Pick with --columns, the label last."
            )

    def _targets(self, table: Labelled) -> Spans:
        """Return the rows' labels in the model's numbering, as a side with one id a row."""
        label_ids = {label: label_id for label_id, label in enumerate(self.labels)}
        # A name that the model lacks occurs only in another split of the source.
        renumbered = np.array([label_ids.get(name, NO_TARGET) for name in table.names])
        targets = renumbered[table.ids]
        return Spans.tiling([targets], np.ones_like(targets))

    # An update

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """`sides` are the texts' token ids, and then the label ids [rows, 1]."""
        batch = self._pack(sides[:-1], languages[0])
        return [dataclasses.replace(batch, name=f"classify/{languages[0]}", targets=sides[-1])]

    def _pack(self, texts: Sequence[Tensor], language: str) -> Batch:
        before, after = self.layout.around_sentence()
        if len(texts) == 1:
            return self.layout.pack([[before, texts[0], after]], [language])
        first, second = texts
        return self.layout.pack([[before, first, self.layout.between], [second, after]], [language])

    def losses(self, batch: Batch) -> dict[str, Loss]:
        logits = self._logits(batch)
        gold = to_device(batch.targets[:, 0], logits.device)
        counts = {}  # each is [labels]
        if not self.training:  # counting would make training wait for the GPU
            predicted = logits.argmax(1)
            counts["gold"] = gold.bincount(minlength=len(self.labels))
            counts["predicted"] = predicted.bincount(minlength=len(self.labels))
            counts["matched"] = gold[gold == predicted].bincount(minlength=len(self.labels))
        total = F.cross_entropy(logits, gold, reduction="sum")
        return {batch.name: Loss(total, len(gold), counts=counts)}

    def _logits(self, batch: Batch) -> Tensor:
        config = self.transformer.config
        pooled = self._pooled(batch)
        if config.architecture in _ACTIVATIONS:
            pooled = self.activation(self.dense(pooled))
        elif config.architecture == "modernbert":
            pooled = self.transformer.before_head(pooled)
        logits: Tensor = self.output(dropout(pooled, config.dropout, self.training))
        return logits.float()

    def _pooled(self, batch: Batch) -> Tensor:
        """Return a state for each row: [rows, dim]."""
        # BERT and its relatives classify by their first token, and the others by the mean.
        if self.transformer.config.switches.post_norm:
            is_first = torch.arange(batch.tokens.size(1)).expand_as(batch.tokens) == 0
            return self.hidden(batch, is_first)
        is_token = batch.tokens != self.tokenizer.pad_id
        return mean_where(self.hidden(batch), to_device(is_token, self.transformer.device))

    def forward(self, tokens: Tensor, **arguments: Any) -> Tensor:
        """Return logits [rows, labels] for rows that already contain their special tokens."""
        segments = self.segments(tokens, self.languages.names[0])
        prefix = self.layout.prefix(tokens)
        batch = Batch(name="", tokens=tokens, targets=tokens, prefix=prefix, segments=segments)
        return self._logits(dataclasses.replace(batch, **arguments))

    # Validation

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        """Return accuracy, and macro F1 over the labels in the targets or the predictions."""
        matched = counts["matched"].double()
        occurrences = counts["gold"] + counts["predicted"]
        occurs = occurrences > 0
        f1 = 2 * matched[occurs] / occurrences[occurs]
        return {ACCURACY.name: float(matched.sum()) / targets, MACRO_F1.name: float(f1.mean())}

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        (label_id,) = sides[-1]
        # In a prompt, a tab separates the two texts of a pair.
        texts = [self.tokenizer.decode(ids).replace("\t", " ") for ids in sides[:-1]]
        return Example("\t".join(texts), self.labels[label_id])

    # Inference

    @torch.no_grad()
    def classify(self, prompts: Sequence[str], options: GenerateOptions) -> list[Classified]:
        """Predict the label of each text, or of each pair `first<TAB>second`."""
        options.refuse_ensemble("classify")
        if options.num_samples > 1:
            raise OptionError(
                "labels are not sampled. --format jsonl lists every one's probability."
            )
        rows = [self._encode(prompt) for prompt in prompts]
        probabilities = torch.empty(len(rows), len(self.labels))
        for language, indices in self._plan_batches(rows, options):
            texts = self._padded_sides([rows[index] for index in indices])
            probabilities[indices] = self._logits(self._pack(texts, language)).softmax(1).cpu()
        return [self._classified(row) for row in probabilities.tolist()]

    def _split_prompt(self, prompt: str) -> Sequence[str]:
        """Return the prompt's one or two texts."""
        if self.options.paired is False:
            return [prompt]
        pair = split_pair(prompt)
        if pair:
            return pair
        if self.options.paired:
            raise DataError(f"this model labels pairs, but {prompt[:40]!r} has no <TAB>.")
        return [prompt]

    def _encode(self, prompt: str) -> list[Tensor]:
        texts = self._split_prompt(prompt)
        longest = self._longest_text(len(texts))
        encoded = [self.tokenizer.encode(text.strip().replace("\n", " ")) for text in texts]
        if max(map(len, encoded)) > longest:
            warn(f"a text has over {longest} tokens, and the rest of it is not read")
        return [torch.tensor(ids[:longest], dtype=torch.long) for ids in encoded]

    def _plan_batches(
        self, rows: Sequence[list[Tensor]], options: GenerateOptions
    ) -> Iterator[tuple[str, list[int]]]:
        """Yield each batch's language, and the indices of its rows, which are of similar length."""
        lengths = [sum(map(len, texts)) for texts in rows]
        # An imported classifier may be given single texts and pairs, which cannot share a batch.
        groups: dict[tuple[str, int], list[int]] = {}
        for index in sorted(range(len(rows)), key=lambda index: lengths[index]):
            texts = rows[index]
            language = self.layout.input_language(texts[0].tolist(), options)
            groups.setdefault((language, len(texts)), []).append(index)
        for (language, _), indices in groups.items():
            for start in range(0, len(indices), options.batch_size):
                yield language, indices[start : start + options.batch_size]

    def _padded_sides(self, rows: Sequence[list[Tensor]]) -> list[Tensor]:
        """Return the rows' first texts [rows, time], and their second if they are pairs."""
        pad_id = self.tokenizer.pad_id
        sides = []
        for texts in zip(*rows, strict=True):
            sides.append(pad_sequence(list(texts), batch_first=True, padding_value=pad_id))
        return sides

    def _classified(self, probabilities: list[float]) -> Classified:
        labelled = zip(self.labels, probabilities, strict=True)
        ranked = sorted(labelled, key=operator.itemgetter(1), reverse=True)
        label, probability = ranked[0]
        return Classified(label, probability, dict(ranked))

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        if MASK in prompt or options.to:
            return None
        return LABEL

    def check_prompt(self, prompt: str, options: GenerateOptions) -> None:
        """Raise if the model labels pairs, and the prompt is none."""
        self._split_prompt(prompt)

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        texts = [request.text for request in requests]
        return [[classified.output()] for classified in self.classify(texts, options)]


# The set of labels


def _labelled_tables(corpus: Corpus) -> list[Labelled]:
    return [table for _, table in corpus.encoded(LabelFormat.layout)]


def _labels_of(tables: Sequence[Labelled], init: TrainOptions | None) -> tuple[str, ...]:
    """Return the labels for a run without --labels."""
    names = set()
    row_count = 0
    for table in tables:
        names.update(table.names)
        row_count += len(table.ids)
    if isinstance(init, ClassifyOptions) and names <= set(init.labels):
        labels = list(init.labels)  # so that the trained head can be reused
    else:
        # Numbers go last, and by their length first, so that 9 comes before 10.
        labels = sorted(names, key=lambda name: (len(name) if name.isdecimal() else 0, name))

    most_labels = max(_MOST_UNQUESTIONED_LABELS, row_count // _FEWEST_ROWS_PER_LABEL)
    if len(labels) < 2 or len(names) > most_labels:
        raise DataError(
            f"the {row_count:,} rows of --train have {len(names):,} different label(s): "
            f"{_listed(labels)}. Is that the right column? Name it last in --columns."
        )
    _refuse_look_alikes(labels)
    if names != {"-1", "1"}:  # there, -1 is the negative class
        for label in labels:
            if label.casefold() in _UNLABELLED:
                warn(f"the label {label!r} is learnt as a class. If it means none, remove its rows")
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


def _listed(labels: Sequence[str]) -> str:
    text = ", ".join(labels[:_SHOWN_LABELS])
    if len(labels) > _SHOWN_LABELS:
        text += ", …"
    return text
