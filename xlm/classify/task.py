"""Sequence classification of a text or of a pair of texts.

The classification head matches that of transformers for the architecture, so it can be exported.
"""

import dataclasses
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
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
from xlm.metrics.base import Metric
from xlm.nn.loss import Loss
from xlm.nn.ops import dropout, mean_where, to_device
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import Data
from xlm.tasks.layout import LabelledLayout
from xlm.tasks.masked import split_pair
from xlm.text.tokenizer import MASK

LABEL = "label text"
# Of the head's dense layer. XLM has none, and ModernBERT takes its language-model head's.
_ACTIVATIONS = {"llama": nn.GELU, "gpt2": nn.GELU, "bert": nn.Tanh, "distilbert": nn.ReLU}
_UNLABELLED = {"-1", "-1.0", "-100", "?", "na", "n/a", "nan", "null", "unlabeled", "unlabelled"}
_MAX_SHOWN = 12  # the most labels that a message lists


@dataclasses.dataclass(frozen=True)
class Classified:
    label: str
    probability: float
    probabilities: dict[str, float]  # every label's, the likeliest first

    def output(self) -> Output:
        details = {"probability": self.probability, "probabilities": self.probabilities}
        return Output(self.label, details, kind="label")


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(labels[:_MAX_SHOWN]) + (", …" if len(labels) > _MAX_SHOWN else "")


def _labelled(corpus: Corpus) -> list[Labelled]:
    return [rows for _, rows in corpus.encoded(LabelFormat.layout)]


def _label_counts(records: Labelled) -> Counter[str]:
    counts = np.bincount(records.ids, minlength=len(records.names)).tolist()
    return Counter(dict(zip(records.names, counts, strict=True)))


def _refuse_look_alikes(labels: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(". ")
        if (other := seen.setdefault(plain, label)) != label:
            raise DataError(
                f"--train has both the labels {other!r} and {label!r}. Write them alike or, if "
                "they do differ, name all labels with --labels."
            )


class Classifier(Task):
    Options = ClassifyOptions
    options: ClassifyOptions
    data = LabelFormat
    layout_class = LabelledLayout
    metrics = (Metric("macro_f1", scale=1, needs="a classifier, and a table with labels"),)
    exports_as = "classifier"
    predicts_tokens = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 16,
        "lines": "sentences",
        "valid_share": 1,
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, self.labels = self.transformer.config, self.options.labels
        if len(self.labels) < 2:
            raise OptionError("a classifier needs two or more labels.")
        if config.architecture in _ACTIVATIONS:
            self.dense = nn.Linear(config.embed_dim, config.embed_dim)
            self.activation = _ACTIVATIONS[config.architecture]()
        self.output = nn.Linear(config.embed_dim, len(self.labels))

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> None:
        return None

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        assert isinstance(options, ClassifyOptions)
        if not (tables := _labelled(data.train)):
            raise DataError(
                "--task classify needs a table with a text and a label in each row, but --train "
                "names none. Give TSV, CSV or JSON Lines in one language, as in en=train.tsv."
            )
        found = {name for records in tables for name in records.names}
        rows = sum(len(records.ids) for records in tables)
        labels = sorted(found, key=lambda name: (len(name) * name.isdecimal(), name))
        if isinstance(init, ClassifyOptions) and found <= set(init.labels):
            labels = list(init.labels)  # so that the trained head can be reused
        if not options.labels and (len(labels) < 2 or len(found) > max(20, rows // 2)):
            raise DataError(
                f"the {rows:,} rows of --train have {len(found):,} different label(s): "
                f"{_listed(labels)}. Is that the right column? Name it last in --columns."
            )
        _refuse_look_alikes(() if options.labels else labels)
        for label in () if options.labels or found == {"-1", "1"} else labels:
            if label.casefold() in _UNLABELLED:
                warn(f"the label {label!r} is learnt as a class. If it means none, remove its rows")
        paired = len(tables[0].texts) > 1 if options.paired is None else options.paired
        return {"labels": options.labels or tuple(labels), "paired": paired}

    def longest_input(self) -> tuple[int, str]:
        before, after = self.layout.around_sentence()
        second = len(self.layout.between) + self.options.bptt_len if self.options.paired else 0
        return len(before) + self.options.bptt_len + second + len(after), "--bptt-len"

    def describe(self) -> str:
        return f"{'a pair' if self.options.paired else 'a text'} as one of {_listed(self.labels)}"

    def feeds(self, corpus: Corpus) -> list[Feed]:
        return [self._feed(records) for records in _labelled(corpus)]

    def _feed(self, records: Labelled) -> Feed:
        counts, name = +_label_counts(records), records.source.name
        longest = self._longest_text(len(records.texts))
        if unknown := [label for label in counts if label not in self.labels]:
            raise DataError(
                f"{name} has the label(s) {_listed(unknown)}, but the model's are "
                f"{_listed(self.labels)}. Correct them, or name all with --labels in a new run."
            )
        if not self._accepts(len(records.texts)):
            raise DataError(
                f"{name} has {len(records.texts)} text(s) a row, but the model reads "
                f"{1 + bool(self.options.paired)}. Pick with --columns, the label last."
            )
        label_ids = {label: label_id for label_id, label in enumerate(self.labels)}
        ids = np.array([label_ids.get(label, -1) for label in records.names])[records.ids]
        texts = [Spans(t.stream, t.starts, np.minimum(t.lengths, longest)) for t in records.texts]
        batches = BucketIterator(*texts, Spans.tiling([ids], np.ones_like(ids)), **self.batching())
        summary = _listed([f"{label} {count:,}" for label, count in counts.most_common()])
        if cut := sum(int((text.lengths > longest).sum()) for text in records.texts):
            summary += f"; {cut:,} text(s) cut to --bptt-len"
        return Feed(records.source.languages[:1], batches, summary)

    def _longest_text(self, texts: int) -> int:
        if self.options.paired is not None:
            return self.options.bptt_len
        # An imported classifier's training length is unknown, so use its context length.
        controls = sum(map(len, self.layout.around_sentence())) + (texts - 1) * len(
            self.layout.between
        )
        return (self.context - controls) // texts

    def _accepts(self, texts: int) -> bool:
        return self.options.paired in (None, texts > 1)

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """`sides` are the texts' token ids, and then the label ids [rows, 1]."""
        *texts, labels = sides
        batch = self._lay_out(texts, languages[0])
        return [dataclasses.replace(batch, name=f"classify/{languages[0]}", targets=labels)]

    def _lay_out(self, texts: Sequence[Tensor], language: str) -> Batch:
        before, after = self.layout.around_sentence()
        if len(texts) == 1:
            return self.layout.pack([[before, texts[0], after]], [language])
        return self.layout.pack(
            [[before, texts[0], self.layout.between], [texts[1], after]], [language]
        )

    def _logits(self, batch: Batch) -> Tensor:
        config = self.transformer.config
        if config.switches.post_norm:
            is_first = torch.arange(batch.tokens.size(1)).expand_as(batch.tokens) == 0
            pooled = self.hidden(batch, is_first)
        else:
            is_real = batch.tokens != self.tokenizer.pad_id
            pooled = mean_where(self.hidden(batch), to_device(is_real, self.transformer.device))
        if config.architecture in _ACTIVATIONS:
            pooled = self.activation(self.dense(pooled))
        elif config.architecture == "modernbert":
            pooled = self.transformer.before_head(pooled)
        logits: Tensor = self.output(dropout(pooled, self.training * config.dropout))
        return logits.float()

    def forward(self, tokens: Tensor, **arguments: Any) -> Tensor:
        """Return logits [rows, labels] for rows that already contain their special tokens."""
        segments = self.segments(tokens, self.languages.names[0])
        batch = Batch("", tokens, tokens, self.layout.prefix(tokens), segments=segments)
        return self._logits(dataclasses.replace(batch, **arguments))

    def losses(self, batch: Batch) -> dict[str, Loss]:
        logits = self._logits(batch)
        gold, counts = to_device(batch.targets[:, 0], logits.device), {}
        if not self.training:  # counting forces a GPU sync
            found = logits.argmax(1)
            kinds = {"wanted": gold, "found": found, "hits": gold[gold == found]}
            counts = {kind: ids.bincount(minlength=len(self.labels)) for kind, ids in kinds.items()}
        total = F.cross_entropy(logits, gold, reduction="sum")
        return {batch.name: Loss(total, len(gold), counts=counts)}

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        """Return accuracy, and macro F1 over the labels in the targets or the predictions."""
        hits, uses = counts["hits"].double(), counts["wanted"] + counts["found"]
        f1 = 2 * hits[uses > 0] / uses[uses > 0]
        return {"accuracy": float(hits.sum()) / targets, "macro_f1": float(f1.mean())}

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        *texts, (label_id,) = sides
        prompt = "\t".join(self.tokenizer.decode(ids).replace("\t", " ") for ids in texts)
        return Example(prompt, self.labels[label_id])

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        return None if MASK in prompt or options.to else LABEL

    def check_prompt(self, prompt: str, options: GenerateOptions) -> None:
        self._texts(prompt)

    def _texts(self, prompt: str) -> Sequence[str]:
        pair = None if self.options.paired is False else split_pair(prompt)
        if not pair and not self._accepts(1):
            raise DataError(f"this model labels pairs, but {prompt[:40]!r} has no <TAB>.")
        return pair or [prompt]

    def _encode(self, prompt: str) -> list[Tensor]:
        texts = [self.tokenizer.encode(t.strip().replace("\n", " ")) for t in self._texts(prompt)]
        longest = self._longest_text(len(texts))
        if max(map(len, texts)) > longest:
            warn(f"a text has over {longest} tokens, and the rest of it is not read")
        return [torch.tensor(ids[:longest], dtype=torch.long) for ids in texts]

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        texts = [request.text for request in requests]
        return [[classified.output()] for classified in self.classify(texts, options)]

    @torch.no_grad()
    def classify(self, prompts: Sequence[str], options: GenerateOptions) -> list[Classified]:
        """Predict the label of each text, or of each pair `first<TAB>second`."""
        options.refuse_ensemble("classify")
        if options.num_samples > 1:
            raise OptionError(
                "labels are not sampled. --format jsonl lists every one's probability."
            )
        rows = [self._encode(prompt) for prompt in prompts]
        groups: dict[tuple[str, int], list[int]] = {}
        for index in sorted(range(len(rows)), key=lambda index: sum(map(len, rows[index]))):
            language = self.layout.input_language(rows[index][0].tolist(), options)
            groups.setdefault((language, len(rows[index])), []).append(index)
        found = torch.empty(len(rows), len(self.labels))
        for (language, _), indices in groups.items():
            for some in torch.tensor(indices).split(options.batch_size):
                sides = zip(*(rows[index] for index in some.tolist()), strict=True)
                texts = [pad_sequence(list(side), True, self.tokenizer.pad_id) for side in sides]
                found[some] = self._logits(self._lay_out(texts, language)).softmax(1).cpu()
        return [self._classified(probabilities) for probabilities in found.tolist()]

    def _classified(self, probabilities: list[float]) -> Classified:
        ranked = sorted(zip(self.labels, probabilities, strict=True), key=lambda each: -each[1])
        label, probability = ranked[0]
        return Classified(label, probability, dict(ranked))
