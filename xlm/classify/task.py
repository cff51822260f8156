"""Sequence classification of a text or of a pair of texts.

The classification head matches that of transformers for the architecture, so it can be exported.
"""

import dataclasses
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from xlm.classify.data import LabelFormat, Labelled, Row, rows_by_language
from xlm.classify.defaults import (
    default_epochs,
    labelled_tables,
    labels_of,
    listed_labels,
    row_lengths_of,
    text_length,
)
from xlm.classify.ngrams import NgramModel
from xlm.classify.options import ClassifyOptions
from xlm.classify.translate_train import TranslateTrain
from xlm.classify.windows import Texts, windows_of
from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import Evaluation, ScoredRows
from xlm.data.dataset import Corpus
from xlm.data.iterators import BucketIterator, Spans
from xlm.errors import DataError, OptionError, listed
from xlm.metrics.base import ACCURACY, ACCURACY_FLOOR, NGRAMS, Metric
from xlm.metrics.labels import accuracy_and_f1, label_counts
from xlm.nn.loss import Loss
from xlm.nn.ops import dropout, mean_where, to_device
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import AutoRules, Data
from xlm.tasks.layout import LabelledLayout
from xlm.tasks.masked import split_pair
from xlm.tasks.mixing import NETWORK_ALONE, MixingTask, Mixture, log_shares
from xlm.text.tokenizer import MASK

LABEL = "label text"  # the task's job in `generate`
MACRO_F1 = Metric("macro_f1", scale=1, needs="a classifier, and a table with labels")

# Of the head's dense layer. XLM has none, and ModernBERT takes its language-model head's.
_ACTIVATIONS = {"llama": nn.GELU, "gpt2": nn.GELU, "bert": nn.Tanh, "distilbert": nn.ReLU}

# Memory grows with the tokens of one pass through the model, so long rows and many windows take
# several passes. This is 16 rows of 256 tokens.
_TOKENS_AT_ONCE = 4096
_SHORT_ROW = 256  # tokens; a batch of such rows is not divided, whatever its size


@dataclasses.dataclass(frozen=True)
class Classified:
    label: str
    probability: float
    probabilities: dict[str, float]  # every label's, the likeliest first

    def output(self) -> Output:
        details = {"probability": self.probability, "probabilities": self.probabilities}
        return Output(self.label, details, kind="label")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TextBatch(Batch):
    """Whole texts without special tokens, which `losses` lays out in windows."""

    language: str
    widths: list[int]  # the columns of `tokens` that the first text has, and any second
    offsets: list[float]  # for each label's logit


class Classifier(MixingTask):
    Options = ClassifyOptions
    options: ClassifyOptions
    data = LabelFormat
    layout_class = LabelledLayout
    metrics = (MACRO_F1, NGRAMS)
    exports_as = "classifier"
    predicts_tokens = False
    # A fine-tuned network is too sure of itself, and the regression is not.
    usual_mixture = Mixture(0.4, 1.0)
    defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 16,  # in rows, as BERT's authors fine-tune, since each row is one target
        "lines": "sentences",
        "valid_share": 1,
    }
    # At the rate of pretraining, a few hundred labels erase what a model has learnt, and a new one
    # learns them by heart.
    tuning_defaults: ClassVar[Mapping[str, Any]] = {
        "lr": 0.003,
        "dropout": 0.1,
        "subword_dropout": 0.15,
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
        self._label_rows = torch.zeros(len(self.labels))  # in the training data, once it is read

    # Before there is a model

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> AutoRules | None:
        return None if "+" in options.task else AutoRules(fits_training=False)

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        assert isinstance(options, ClassifyOptions)
        tables = labelled_tables(data.train)
        if not tables:
            raise DataError(
                "--task classify needs a table with a text and a label in each row, but --train "
                "names none. Give TSV, CSV or JSON Lines in one language, as in en=train.tsv."
            )
        paired = options.paired
        if paired is None:
            paired = len(tables[0].texts) > 1
        defaults = {
            "labels": options.labels or labels_of(tables, init),
            "paired": paired,
            "bptt_len": text_length(options, data, text_count=2 if paired else 1),
            **cls.ngram_defaults(data.tokenizer),
        }
        if "+" not in options.task:
            defaults["max_epoch"] = default_epochs(sum(len(table.ids) for table in tables))
            if init is None and options.optimizer == "muon":
                defaults |= cls.tuning_defaults
                if data.tokenizer.splitter.kind != "sentencepiece":
                    del defaults["subword_dropout"]
        if labelled_tables(data.valid):
            # The loss turns while the labels still improve, and accuracy ignores rare labels.
            defaults["best_metric"] = f"valid/{MACRO_F1.name}"
        return defaults

    # What it reads

    def describe(self) -> str:
        subject = "a pair" if self.options.paired else "a text"
        return f"{subject} as one of {listed_labels(self.labels)}"

    def longest_input(self) -> tuple[int, str]:
        text_count = 2 if self.options.paired else 1
        text_tokens = text_count * self.options.bptt_len
        return text_tokens + self._special_tokens(text_count), "--bptt-len"

    def _special_tokens(self, text_count: int) -> int:
        """Count those in a row of one text or of two."""
        before, after = self.layout.around_sentence()
        return len(before) + (text_count - 1) * len(self.layout.between) + len(after)

    def _room(self, text_count: int) -> int:
        """Return how many tokens a window has for a row's texts together."""
        if self.options.paired is not None:
            return text_count * self.options.bptt_len
        # An imported classifier's training length is unknown, so it reads its whole context.
        return self.context - self._special_tokens(text_count)

    @property
    def longest_row(self) -> int:
        """The most tokens that are read at once, special ones included."""
        text_count = 2 if self.options.paired else 1
        return self._room(text_count) + self._special_tokens(text_count)

    def feeds(self, corpus: Corpus) -> list[Feed]:
        if self.training:
            self._label_rows.zero_()
        return [self._feed(table) for table in labelled_tables(corpus)]

    def _feed(self, table: Labelled) -> Feed:
        all_rows = len(table.ids)
        table = table.labelled_as(self.labels)
        counts = table.counts()
        self._check_table(table, counts)
        batches = BucketIterator(*table.texts, self._targets(table), **self.batching())

        summary = listed_labels([f"{label} {count:,}" for label, count in counts.most_common()])
        if len(table.ids) < all_rows:
            summary += f"; left out {all_rows - len(table.ids):,} without a label"
        room = self._room(len(table.texts))
        long_rows = np.count_nonzero(row_lengths_of(table) > room)
        if long_rows:
            summary += f"; {long_rows:,} row(s) of over {room} tokens are read in windows"

        language = table.source.languages[0]
        augment = None
        if self.training:
            self._label_rows += torch.tensor([counts[label] for label in self.labels])
            directions = self.translated_directions(language, self.lexicons)
            if directions:
                share = self.options.translate_train
                lexicons = [self.lexicons[direction] for direction in directions]
                augment = TranslateTrain(lexicons, self.tokenizer, share)
                summary += f"; {share:.0%} are translated word for word ({listed(directions)})"
        return Feed((language,), batches, summary, augment=augment)

    def translated_directions(self, language: str, directions: Iterable[str]) -> list[str]:
        """Return those of the lexicons' `directions` that translate the rows of `language`."""
        # All rows of a batch share one language embedding.
        if not self.options.translate_train or self.options.lang_embed:
            return []
        return [direction for direction in directions if direction.startswith(f"{language}-")]

    def _check_table(self, table: Labelled, counts: Counter[str]) -> None:
        name = table.source.name
        unknown_labels = [label for label in counts if label not in self.labels]
        if unknown_labels:
            raise DataError(
                f"{name} has the label(s) {listed_labels(unknown_labels)}, but the model's are "
                f"{listed_labels(self.labels)}. Correct them, or name all with --labels in a new "
                "run."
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
        *texts, targets = sides
        tokens = torch.cat(texts, 1)
        batch = _TextBatch(
            name=f"classify/{languages[0]}",
            tokens=tokens,
            targets=targets,
            prefix=self.layout.prefix(tokens),
            language=languages[0],
            widths=[side.size(1) for side in texts],
            offsets=self._adjustment(self._label_rows).tolist(),
        )
        rows, width = tokens.shape
        most_tokens = max(_TOKENS_AT_ONCE, rows * _SHORT_ROW)
        return list(batch.split(max(1, most_tokens // max(1, width))))

    def _adjustment(self, label_rows: Tensor) -> Tensor:
        """Return the part of the logits that only tells how common a label is, [labels].

        Training adds it, so that the network need not learn it (Menon et al., 2021).
        """
        return self.options.logit_adjustment * log_shares(label_rows)

    def _pack(self, texts: Sequence[Tensor], language: str) -> Batch:
        before, after = self.layout.around_sentence()
        if len(texts) == 1:
            return self.layout.pack([[before, texts[0], after]], [language])
        first, second = texts
        return self.layout.pack([[before, first, self.layout.between], [second, after]], [language])

    def losses(self, batch: Batch) -> dict[str, Loss]:
        assert isinstance(batch, _TextBatch)
        rows = []
        for row in batch.tokens:
            rows.append([ids[ids != self.tokenizer.pad_id] for ids in row.split(batch.widths)])
        logits = self._row_logits(rows, batch.language)
        gold = to_device(batch.targets[:, 0], logits.device)
        counts = {}
        if self.training:  # counting would make it wait for the GPU
            logits = logits + to_device(torch.tensor(batch.offsets), logits.device)
        else:
            counts = label_counts(logits.argmax(1), gold, len(self.labels))
        total = F.cross_entropy(logits, gold, reduction="sum")
        return {batch.name: Loss(total, len(gold), counts=counts)}

    def _row_logits(self, rows: Sequence[Texts], language: str) -> Tensor:
        """Return [rows, labels]: for each row, the mean of its windows' logits."""
        room = self._room(len(rows[0]))
        windows = []
        window_counts = []
        for texts in rows:
            row_windows = windows_of(texts, room)
            windows += row_windows
            window_counts.append(len(row_windows))
        if len(windows) == len(rows):
            return self._window_logits(windows, language)
        logits = self._logits_in_passes(windows, language, max(1, _TOKENS_AT_ONCE // room))
        return torch.stack([of_row.mean(0) for of_row in logits.split(window_counts)])

    def _logits_in_passes(self, windows: Sequence[Texts], language: str, at_once: int) -> Tensor:
        """Return [windows, labels], with the activations of only `at_once` in memory."""
        # Processes that share a sharded model must all make equally many passes.
        if len(windows) <= at_once or (self.training and self.options.shard):
            return self._window_logits(windows, language)
        logits = []
        for start in range(0, len(windows), at_once):
            run = functools.partial(self._window_logits, windows[start : start + at_once], language)
            if self.training:
                logits.append(_recomputed_in_backward(run, self.transformer.device))
            else:
                logits.append(run())
        return torch.cat(logits)

    def _window_logits(self, windows: Sequence[Texts], language: str) -> Tensor:
        pad_id = self.tokenizer.pad_id
        sides = []  # the first texts [windows, time], and the second if they are pairs
        for texts in zip(*windows, strict=True):
            sides.append(pad_sequence(list(texts), batch_first=True, padding_value=pad_id))
        return self._logits(self._pack(sides, language))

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
        accuracy, f1 = accuracy_and_f1(counts)
        majority = int(counts["gold"].max()) / targets
        return {ACCURACY.name: accuracy, ACCURACY_FLOOR: majority, MACRO_F1.name: f1}

    def needs_evaluating(self, wanted: Collection[Metric]) -> bool:
        # The pass that computes the loss has scored the network alone.
        is_outdated = self.is_mixed and (ACCURACY in wanted or MACRO_F1 in wanted)
        return is_outdated or super().needs_evaluating(wanted)

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        """Score the n-grams and, if they are part of the model, the whole and the network alone."""
        scores: dict[str, float | str] = {}
        for language, rows in rows_by_language(corpus, self.labels).items():
            subject = f"classify/{language}"
            logits = {}  # by the names of their accuracy and their F1
            if self.ngram_model:
                logits["accuracy_ngrams", "f1_ngrams"] = self.ngram_model.logits(_joined(rows))
            if self.is_mixed or request.keeps_rows:
                texts = [row.texts for row in rows]
                of_network = self._network_logits(texts, request.decoding(), language)
                whole = self._mixed(of_network, texts)
                logits[ACCURACY.name, MACRO_F1.name] = whole
                if self.is_mixed:
                    logits["accuracy_network", "f1_network"] = of_network
                request.rows[subject] = ScoredRows(
                    inputs=texts,
                    outputs=[self.labels[index] for index in whole.argmax(1).tolist()],
                    references=[[row.label] for row in rows],
                )
            for names, values in logits.items():
                counts = label_counts(values.argmax(1), self._gold(rows), len(self.labels))
                for name, score in zip(names, accuracy_and_f1(counts), strict=True):
                    scores[f"{subject}/{name}"] = score
        return scores

    def _gold(self, rows: Sequence[Row]) -> Tensor:
        unknown = sorted({row.label for row in rows} - set(self.labels))
        if unknown:
            raise DataError(
                f"the data has the label(s) {listed_labels(unknown)}, but the model's are "
                f"{listed_labels(self.labels)}."
            )
        return torch.tensor([self.labels.index(row.label) for row in rows])

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        (label_id,) = sides[-1]
        # In a prompt, a tab separates the two texts of a pair.
        texts = [self.tokenizer.decode(ids).replace("\t", " ") for ids in sides[:-1]]
        return Example("\t".join(texts), self.labels[label_id])

    # The n-grams

    def read_ahead(self, corpus: Corpus) -> None:
        rows_by_language(corpus, self.labels)

    def count_ngrams(self, train: Corpus, valid: Corpus) -> dict[str, Any]:
        rows = list(itertools.chain(*rows_by_language(train, self.labels).values()))
        model = NgramModel.fit(_joined(rows), self._gold(rows).tolist(), len(self.labels))
        mixture = NETWORK_ALONE
        valid_rows = rows_by_language(valid, self.labels)
        counted = {table.source.languages[0] for table in labelled_tables(train)}
        languages = self._judging_languages(valid_rows, counted)
        if languages:
            of_network = []
            rows = []
            for language in languages:
                texts = [row.texts for row in valid_rows[language]]
                of_network.append(self._network_logits(texts, GenerateOptions(), language))
                rows += valid_rows[language]
            of_ngrams = self._ngram_logits(model, _joined(rows))
            mixture = self._choose_mixture(torch.cat(of_network), of_ngrams, self._gold(rows))
        return {"ngrams": model.to_state(), "mixture": list(mixture)}

    @property
    def ngram_model(self) -> NgramModel | None:
        state = self.calibration.get("ngrams")
        return NgramModel.from_state(state) if state else None

    def _mixed(self, of_network: Tensor, texts: Sequence[Sequence[str]]) -> Tensor:
        """Return the whole model's logits [rows, labels]."""
        model = self.ngram_model
        if model is None or not self.is_mixed:
            return of_network
        of_ngrams = self._ngram_logits(model, [" ".join(row) for row in texts])
        return self.mixture.logits(of_network, of_ngrams)

    def _ngram_logits(self, model: NgramModel, texts: Sequence[str]) -> Tensor:
        """Return what the n-grams add to a mixture, [texts, labels]."""
        adjusted = model.logits(texts) - self._adjustment(model.label_rows)
        return model.familiarity(texts)[:, None] * adjusted

    # Inference

    @torch.no_grad()
    def classify(self, prompts: Sequence[str], options: GenerateOptions) -> list[Classified]:
        """Predict the label of each text, or of each pair `first<TAB>second`."""
        options.refuse_ensemble("classify")
        if options.num_samples > 1:
            raise OptionError(
                "labels are not sampled. --format jsonl lists every one's probability."
            )
        if not prompts:
            return []
        texts = [self._split_prompt(prompt) for prompt in prompts]
        logits = self._mixed(self._network_logits(texts, options), texts)
        return [self._classified(row) for row in logits.softmax(1).tolist()]

    def _network_logits(
        self, texts: Sequence[Sequence[str]], options: GenerateOptions, language: str | None = None
    ) -> Tensor:
        """Return [rows, labels] on the CPU, for each row's one or two texts."""
        if language and self.options.lang_embed:
            options = dataclasses.replace(options, lang=language)
        rows = [self._encode(row) for row in texts]
        logits = torch.empty(len(rows), len(self.labels))
        for batch_language, indices in self._plan_batches(rows, options):
            logits[indices] = self._row_logits([rows[i] for i in indices], batch_language).cpu()
        return logits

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

    def _encode(self, texts: Sequence[str]) -> list[Tensor]:
        encoded = [self.tokenizer.encode(text.strip().replace("\n", " ")) for text in texts]
        return [torch.tensor(ids, dtype=torch.long) for ids in encoded]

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


def _joined(rows: Sequence[Row]) -> list[str]:
    return [" ".join(row.texts) for row in rows]


def _recomputed_in_backward(run: Callable[[], Tensor], device: torch.device) -> Tensor:
    # torch repeats the dropout only of the devices that it finds among the arguments.
    on_device = torch.empty(0, device=device)
    result: Tensor = checkpoint(lambda _: run(), on_device, use_reentrant=False)
    return result
