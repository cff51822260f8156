"""Token classification: one tag for each word, predicted at its first piece as in transformers."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.config import GenerateOptions, TrainOptions
from xlm.data.dataset import Corpus
from xlm.data.iterators import BucketIterator, Spans
from xlm.errors import DataError, OptionError, listed, warn
from xlm.inference.words import Pieces, in_windows, split_words
from xlm.metrics.base import ACCURACY, Metric
from xlm.nn.loss import Loss
from xlm.nn.ops import dropout, to_device
from xlm.tag.data import TagFormat, TaggedText
from xlm.tag.spans import Span, Viterbi, mark_spans, spans_in, to_bio
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import Data
from xlm.tasks.layout import LabelledLayout
from xlm.text.tokenizer import checked

TAG = "tag words"
_NEEDS = "a tagger, and tags such as B-PER and I-PER"
F1 = Metric("f1", scale=1, by_type=True, needs=_NEEDS)
_MOST_WINDOWS = 4  # a longer sentence is cut for training, so that a batch stays small
_WINDOWS_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class Tagged:
    words: list[str]
    tags: list[str]
    spans: list[Span]  # empty unless the tags are BIO

    def output(self) -> Output:
        spans = [vars(s) | {"text": " ".join(self.words[s.start : s.end])} for s in self.spans]
        return Output(" ".join(self.tags), {"words": self.words, "tags": self.tags, "spans": spans})


def _tagged(corpus: Corpus) -> list[TaggedText]:
    return [text for _, text in corpus.encoded(TagFormat.layout)]


def _named(tags: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Read numbers as indices into `labels`, as Hugging Face's data sets store tags."""
    are_indices = all(t.isdecimal() and t not in labels and int(t) < len(labels) for t in tags)
    return [labels[int(tag)] for tag in tags] if are_indices else list(tags)


class Tagger(Task):
    data = TagFormat
    layout_class = LabelledLayout
    metrics = (
        F1,
        Metric("precision", scale=1, needs=_NEEDS),
        Metric("recall", scale=1, needs=_NEEDS),
    )
    exports_as = "tagger"
    predicts_tokens = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 8, "lines": "sentences", "valid_share": 1, "trim_keep": "alphabet",
    }  # fmt: skip
    tuning_defaults: ClassVar[Mapping[str, Any]] = {
        "lr": 0.003, "dropout": 0.3, "subword_dropout": 0.15,
    }  # fmt: skip

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.labels = self.options.labels
        if len(self.labels) < 2:
            raise OptionError("a tagger needs two or more labels.")
        self.output = nn.Linear(self.transformer.config.embed_dim, len(self.labels))
        self.has_spans = mark_spans(self.labels)
        self._tags = list(self.labels)  # and after them, those that only scored data has
        # A published tagger may have learnt IOB1, and is decoded as transformers decodes it.
        self._is_published = self.languages.counts is None
        is_constrained = self.has_spans and not self._is_published
        self.viterbi = Viterbi(self.labels) if is_constrained else None

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        if "classify" in options.task.split("+"):
            raise OptionError("a model has one set of --labels. Train classify and tag apart.")

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> None:
        return None

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        if not (texts := _tagged(data.train)):
            raise DataError(
                "--task tag needs tagged words, but --train names none. Give CoNLL (a word and its "
                "tag a line, split by a space or a tab, and a blank line between sentences), "
                'CoNLL-U, CSV with the header word,tag, or JSON Lines with "words" and "tags".'
            )
        labels = options.labels or _labels_of(texts, init)
        best = f"valid/{(F1 if mark_spans(labels) else ACCURACY).name}"
        return {"labels": labels, "best_metric": best}

    def longest_input(self) -> tuple[int, str]:
        return self.options.bptt_len + sum(map(len, self.layout.around_sentence())), "--bptt-len"

    @property
    def window_length(self) -> int:
        """The most pieces in a window. What a published tagger was trained on is unknown."""
        whole = self.context - sum(map(len, self.layout.around_sentence()))
        return whole if self._is_published else self.options.bptt_len

    def describe(self) -> str:
        return f"each word as one of {listed(self.labels)}"

    # Training and scoring

    def feeds(self, corpus: Corpus) -> list[Feed]:
        return [self._feed(text) for text in _tagged(corpus)]

    def _feed(self, text: TaggedText) -> Feed:
        text = dataclasses.replace(text, names=_named(text.names, self.labels))
        counts = text.counts()
        self._admit(counts, text.source.name)
        ids = np.array([self._tags.index(tag) if tag in counts else 0 for tag in text.names])
        tags = np.where(text.tags >= 0, ids[np.maximum(text.tags, 0)], NO_TARGET)
        pieces, marks = (Spans.tiling([each], text.lengths) for each in (text.pieces, tags))
        if self.training:
            pieces, marks = (
                each.cut(_MOST_WINDOWS * self.window_length) for each in (pieces, marks)
            )
        summary = f"{counts.total():,} words: "
        summary += listed(f"{tag} {count:,}" for tag, count in counts.most_common())
        if long := int((text.lengths > self.window_length).sum()):
            summary += f"; {long:,} sentence(s) over --bptt-len are read in windows"
        batches = BucketIterator(pieces, beside=[marks], **self.batching())
        return Feed(text.source.languages, batches, summary)

    def _admit(self, counts: Counter[str], name: str) -> None:
        """Let scored data have tags that the model lacks, as another language's may."""
        if not (unknown := [tag for tag in counts if tag not in self.labels]):
            return
        found = (
            f"{name} has the tag(s) {listed(unknown)}, but the model's are {listed(self.labels)}"
        )
        if self.training:
            raise DataError(f"{found}. Correct them, or name all with --labels in a new run.")
        if 2 * sum(counts[tag] for tag in unknown) > counts.total():
            raise DataError(f"{found}. If its tags are in another column, name it with --columns.")
        warn(f"{found}; their words count as wrong")
        self._tags += [tag for tag in unknown if tag not in self._tags]

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """`sides` are whole sentences' pieces, and a label id at each word's first, else -100."""
        pieces, tags = sides
        targets = tags.masked_fill(pieces == self.tokenizer.pad_id, NO_TARGET)
        return [Batch(f"tag/{languages[0]}", pieces, targets, self.layout.prefix(pieces))]

    def _head(self, hidden: Tensor) -> Tensor:
        config = self.transformer.config
        if config.architecture == "modernbert":  # all its heads share the dense layer
            hidden = self.transformer.before_head(hidden)
        logits: Tensor = self.output(dropout(hidden, self.training * config.dropout))
        return logits.float()

    def forward(self, tokens: Tensor, **arguments: Any) -> Tensor:
        """Return logits [rows, time, labels] for rows that already contain their special tokens."""
        segments = self.segments(tokens, self.languages.names[0])
        batch = Batch("", tokens, tokens, self.layout.prefix(tokens), segments=segments)
        return self._head(self.hidden(dataclasses.replace(batch, **arguments)))

    def _word_logits(self, rows: Sequence[Tensor], is_first: Tensor, language: str) -> Tensor:
        """Return [words, labels]. `is_first` marks the words' first pieces, row after row."""
        windows = in_windows(self, rows, language, self.window_length)
        parts = windows.split(None if self.training else _WINDOWS_AT_ONCE)
        wanted = ((part.targets >= 0) & is_first[part.targets.relu()] for part in parts)
        return self._head(torch.cat(list(map(self.hidden, parts, wanted))))

    def losses(self, batch: Batch) -> dict[str, Loss]:
        is_real, is_first = batch.tokens != self.tokenizer.pad_id, batch.targets != NO_TARGET
        rows = batch.tokens[is_real].split(is_real.sum(1).tolist())
        logits = self._word_logits(rows, is_first[is_real], batch.name.partition("/")[2])
        gold, counts = batch.targets[is_first], Counter[str]()
        if not self.training:  # decoding forces a GPU sync
            sizes = is_first.sum(1).tolist()
            for own, ids in zip(logits.detach().cpu().split(sizes), gold.split(sizes), strict=True):
                counts += self._compare(self._decode(own), [self._tags[i] for i in ids.tolist()])
        is_known = gold < len(self.labels)
        known = to_device(gold.where(is_known, NO_TARGET), logits.device)
        total = F.cross_entropy(logits, known, reduction="sum")
        tensors = {name: torch.tensor(count) for name, count in counts.items()}
        return {batch.name: Loss(total, int(is_known.sum()), counts=tensors)}

    def _decode(self, logits: Tensor) -> list[str]:
        viterbi = self.viterbi
        ids = viterbi.confident(logits.numpy()) if viterbi else logits.argmax(1).tolist()
        tags = [self.labels[i] for i in ids]
        return to_bio(tags) if self.has_spans else tags

    def _compare(self, tags: list[str], gold: list[str]) -> Counter[str]:
        counts = Counter(words=len(gold), correct=sum(map(str.__eq__, tags, gold)))
        found, wanted = ({*spans_in(each)} if self.has_spans else set() for each in (tags, gold))
        for kind, spans in (("found", found), ("wanted", wanted), ("hits", found & wanted)):
            counts.update(name for span in spans for name in (kind, f"{kind} {span.type}"))
        return counts

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        """Return accuracy over words and, as seqeval does, micro-averaged scores over spans."""
        n = Counter({name: int(count) for name, count in counts.items()})

        def f1(of: str) -> float:
            return 2 * n[f"hits{of}"] / max(1, n[f"found{of}"] + n[f"wanted{of}"])

        scores = {"accuracy": n["correct"] / n["words"]}
        if self.has_spans:
            scores |= {"f1": f1(""), "precision": n["hits"] / max(1, n["found"])}
            scores["recall"] = n["hits"] / max(1, n["wanted"])
            for kind in sorted({name.partition(" ")[2] for name in n} - {""}):
                scores[f"f1_{re.sub('[/@]', '_', kind)}"] = f1(f" {kind}")
        return scores

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        marked = [pair for pair in zip(*sides, strict=True) if pair[0] != self.tokenizer.pad_id]
        starts = [place for place, (_, tag) in enumerate(marked) if tag != NO_TARGET]
        spans = itertools.pairwise([*starts, len(marked)])
        words = (self.tokenizer.decode(sides[0][a:b]).replace(" ", "") or "?" for a, b in spans)
        return Example(" ".join(words), " ".join(self._tags[marked[a][1]] for a in starts))

    # In `generate`

    @torch.inference_mode()
    def tag(self, sentences: Sequence[Sequence[str]], options: GenerateOptions) -> list[Tagged]:
        options.refuse_ensemble("tag")
        if options.num_samples > 1 or options.asks_for_sampling:
            raise OptionError("tags are not sampled. Leave out --num-samples and --temperature.")
        split = split_words(self.tokenizer, [list(map(checked, words)) for words in sentences])
        groups: dict[str, list[int]] = {}
        for index in sorted(range(len(split)), key=lambda index: len(split[index].ids)):
            if ids := split[index].ids:
                groups.setdefault(self.layout.input_language(ids, options), []).append(index)
        tags: list[list[str]] = [[] for _ in sentences]
        for language, indices in groups.items():
            for start in range(0, len(indices), options.batch_size):
                some = indices[start : start + options.batch_size]
                found = self._tag_batch([split[index] for index in some], language)
                for index, own in zip(some, found, strict=True):
                    tags[index] = own
        return [
            Tagged(list(words), own, spans_in(own) if self.has_spans else [])
            for words, own in zip(sentences, tags, strict=True)
        ]

    def _tag_batch(self, split: Sequence[Pieces], language: str) -> Iterator[list[str]]:
        is_first = torch.tensor(
            [not n for each in split for size in each.sizes for n in range(size)]
        )
        logits = self._word_logits([torch.tensor(each.ids) for each in split], is_first, language)
        return map(self._decode, logits.cpu().split([len(each.sizes) for each in split]))

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        return None if options.to else TAG

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        found = self.tag([request.text.split() for request in requests], options)
        return [[each.output()] for each in found]


def _labels_of(texts: Sequence[TaggedText], init: TrainOptions | None) -> tuple[str, ...]:
    found = {name for text in texts for name in text.names}
    if init and "tag" in init.task.split("+") and found <= {*init.labels}:
        return init.labels  # so that the trained head can be reused
    labels = sorted(found, key=lambda tag: (len(tag) * tag.isdecimal(), tag))
    if mark_spans(found):
        labels.sort(key=lambda tag: (tag != "O", tag[1:], tag[0]))
    words = sum(text.counts().total() for text in texts)
    if not 1 < len(found) <= max(50, words // 8):
        raise DataError(
            f"the {words:,} words of --train have {len(found):,} different tag(s): "
            f"{listed(labels, 12)}. Is that the right column? Name it with --columns."
        )
    if all(tag.isdecimal() for tag in found):
        warn("the tags are numbers. If they stand for BIO tags, name those in order with --labels")
    return tuple(labels)
