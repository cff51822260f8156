"""Token classification: one tag for each word, predicted at its first piece as in transformers."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import Evaluation, ScoredRows
from xlm.data.dataset import Corpus
from xlm.data.files import LONGEST_LINE
from xlm.data.iterators import BucketIterator, Ids, Spans
from xlm.data.tagged.columns import names_entities
from xlm.data.tagged.schemes import OUTSIDE, are_bio, spelling_of_labels
from xlm.errors import DataError, OptionError, listed, warn
from xlm.inference.words import Pieces, in_windows, split_words
from xlm.metrics.base import ACCURACY
from xlm.nn.loss import Loss
from xlm.nn.ops import dropout, to_device
from xlm.tag.data import TagFormat, TaggedRow, TaggedText
from xlm.tag.raw_text import RawTextSplitter, word_shapes
from xlm.tag.scores import (
    F1,
    PRECISION,
    RECALL,
    count_labels,
    count_spans,
    count_words,
    label_scores,
    span_scores,
    word_scores,
)
from xlm.tag.spans import Span, Viterbi, spans_in, to_bio
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import Data
from xlm.tasks.layout import LabelledLayout
from xlm.text.tokenizer import Tokenizer, checked

TAG = "tag words"  # the task's job in `generate`

_MOST_WINDOWS = 4  # a longer sentence is trained on in parts, so that a batch stays small
_PIECES_FOR_SHAPES = 100_000  # of each source
_WINDOWS_AT_ONCE = 64  # outside training, where a sentence may have any length

# A column with over 50 values, each on under 8 words on average, holds words or ids, and no tags.
_MOST_UNQUESTIONED_TAGS = 50
_FEWEST_WORDS_PER_TAG = 8
_SHOWN_TAGS = 12  # enough to recognise such a column


@dataclasses.dataclass(frozen=True)
class Tagged:
    words: list[str]
    tags: list[str]
    spans: list[Span]  # empty unless the tags mark spans
    # Of raw text only: that text, and each word's start and end in it.
    sentence: str | None = dataclasses.field(default=None, compare=False)
    offsets: list[tuple[int, int]] = dataclasses.field(default_factory=list, compare=False)

    def output(self) -> Output:
        spans = []
        for span in self.spans:
            text = " ".join(self.words[span.start : span.end])
            row = {"type": span.type, "start": span.start, "end": span.end, "text": text}
            if self.sentence is not None:
                start = self.offsets[span.start][0]
                end = self.offsets[span.end - 1][1]
                row |= {"text": self.sentence[start:end], "start_char": start, "end_char": end}
            spans.append(row)
        details: dict[str, Any] = {"words": self.words, "tags": self.tags, "spans": spans}
        if self.sentence is not None:
            details |= {"sentence": self.sentence, "offsets": self.offsets}
        return Output(" ".join(self.tags), details)


class Tagger(Task):
    data = TagFormat
    layout_class = LabelledLayout
    metrics = (F1, PRECISION, RECALL)
    exports_as = "tagger"
    predicts_tokens = False
    defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 8,  # tagged sentences are few, so small batches give enough updates
        "lines": "sentences",
        "valid_share": 1,
    }
    # A small model soon learns the training names by heart. Subword dropout helps most.
    tuning_defaults: ClassVar[Mapping[str, Any]] = {
        "lr": 0.003,
        "dropout": 0.3,
        "subword_dropout": 0.15,
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.labels = self.options.labels
        if len(self.labels) < 2:
            raise OptionError("a tagger needs two or more labels.")
        self.output = nn.Linear(self.transformer.config.embed_dim, len(self.labels))
        # Labels of other spellings, such as B_PER or PERSON, are read and written as they are.
        self.is_bio = are_bio(self.labels)
        self._spelling = spelling_of_labels(self.labels)
        self.has_spans = self._spelling is not None
        # A target is an index into this: the labels, and then the tags that only scored data has.
        self._gold_tags = list(self.labels)

        # Only a model that xlm has trained has token counts.
        self._is_published = self.languages.counts is None
        # A published tagger may have learnt IOB1, and is decoded as transformers decodes it.
        self.viterbi = None
        if self.is_bio and not self._is_published:
            self.viterbi = Viterbi(self.labels)

    # Before there is a model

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
        texts = _tagged_texts(data.train)
        labels = options.labels or _labels_of(texts, init, has_columns=bool(options.columns))
        metric = F1 if spelling_of_labels(labels) else ACCURACY
        shapes = word_shapes(_first_words(texts, data.tokenizer))
        return {"labels": labels, "word_shapes": shapes, "best_metric": f"valid/{metric.name}"}

    # What it reads

    def describe(self) -> str:
        return f"each word as one of {listed(self.labels)}"

    def longest_input(self) -> tuple[int, str]:
        before, after = self.layout.around_sentence()
        return len(before) + self.options.bptt_len + len(after), "--bptt-len"

    @property
    def window_length(self) -> int:
        """The most pieces in a window."""
        if not self._is_published:
            return self.options.bptt_len
        # What a published tagger was trained on is unknown, so it reads its whole context.
        before, after = self.layout.around_sentence()
        return self.context - len(before) - len(after)

    def feeds(self, corpus: Corpus) -> list[Feed]:
        return [self._feed(text) for text in _tagged_texts(corpus)]

    def _feed(self, text: TaggedText) -> Feed:
        names = text.names if self.is_bio else text.written_names
        text = dataclasses.replace(text, names=_named_by_labels(names, self.labels))
        counts = text.counts()
        self._admit_unknown_tags(counts, text.source.name)
        pieces = Spans.tiling([text.pieces], text.lengths)
        targets = Spans.tiling([self._targets(text)], text.lengths)
        if self.training:
            pieces = pieces.cut(_MOST_WINDOWS * self.window_length)
            targets = targets.cut(_MOST_WINDOWS * self.window_length)
        batches = BucketIterator(pieces, beside=[targets], **self.batching())

        summary = f"{counts.total():,} words: "
        summary += listed(f"{tag} {count:,}" for tag, count in counts.most_common())
        long_sentences = np.count_nonzero(text.lengths > self.window_length)
        if long_sentences:
            summary += f"; {long_sentences:,} sentence(s) over --bptt-len are read in windows"
        return Feed(text.source.languages, batches, summary)

    def _admit_unknown_tags(self, counts: Counter[str], source_name: str) -> None:
        """Let scored data have tags that the model lacks, as another language's may."""
        unknown_tags = []
        unknown_words = 0
        for tag, count in counts.items():
            if tag not in self.labels:
                unknown_tags.append(tag)
                unknown_words += count
        if not unknown_tags:
            return

        fault = (
            f"{source_name} has the tag(s) {listed(unknown_tags)}, "
            f"but the model's are {listed(self.labels)}"
        )
        if self.training:
            raise DataError(f"{fault}. Correct them, or name all with --labels in a new run.")
        if 2 * unknown_words > counts.total():
            raise DataError(f"{fault}. If its tags are in another column, name it with --columns.")
        warn(f"{fault}; their words count as wrong")
        for tag in unknown_tags:
            if tag not in self._gold_tags:
                self._gold_tags.append(tag)

    def _targets(self, text: TaggedText) -> Ids:
        """Return the text's tags in the model's numbering. Each source has one of its own."""
        renumbered = np.full(len(text.names), NO_TARGET)
        for index, tag in enumerate(text.names):
            if tag in self._gold_tags:  # any other occurs only in another split
                renumbered[index] = self._gold_tags.index(tag)
        targets = np.full(len(text.tags), NO_TARGET)
        is_first_piece = text.tags != NO_TARGET
        targets[is_first_piece] = renumbered[text.tags[is_first_piece]]
        return targets

    # An update

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """`sides` are whole sentences' pieces, and a label id at each word's first, else -100."""
        pieces, tags = sides
        targets = tags.masked_fill(pieces == self.tokenizer.pad_id, NO_TARGET)
        return [Batch(f"tag/{languages[0]}", pieces, targets, self.layout.prefix(pieces))]

    def losses(self, batch: Batch) -> dict[str, Loss]:
        _, _, language = batch.name.partition("/")
        is_piece = batch.tokens != self.tokenizer.pad_id  # [rows, time]
        is_first_piece = batch.targets != NO_TARGET  # [rows, time]
        sentences = batch.tokens[is_piece].split(is_piece.sum(1).tolist())
        logits = self._word_logits(sentences, is_first_piece[is_piece], language)
        gold = batch.targets[is_first_piece]  # [words]

        counts = {}
        if not self.training:  # decoding would make training wait for the GPU
            counts = self._count_matches(logits, gold, word_counts=is_first_piece.sum(1).tolist())
        # A tag that the model lacks counts as wrong in the scores, but has no loss.
        is_label = gold < len(self.labels)
        targets = to_device(gold.where(is_label, NO_TARGET), logits.device)
        total = F.cross_entropy(logits, targets, reduction="sum")
        return {batch.name: Loss(total, int(is_label.sum()), counts=counts)}

    def _word_logits(
        self, sentences: Sequence[Tensor], is_first_piece: Tensor, language: str
    ) -> Tensor:
        """Return [words, labels]. `is_first_piece` covers the pieces of all sentences in turn."""
        windows = in_windows(self, sentences, language, self.window_length)
        states = []
        for batch in windows.split(None if self.training else _WINDOWS_AT_ONCE):
            # Windows overlap. A target is a piece's number, in the one window that tags it.
            is_tagged_here = batch.targets != NO_TARGET
            piece_numbers = batch.targets.clamp(min=0)
            states.append(self.hidden(batch, is_tagged_here & is_first_piece[piece_numbers]))
        return self._head(torch.cat(states))

    def _head(self, hidden: Tensor) -> Tensor:
        config = self.transformer.config
        if config.architecture == "modernbert":  # all its heads share the dense layer
            hidden = self.transformer.before_head(hidden)
        logits: Tensor = self.output(dropout(hidden, config.dropout, self.training))
        return logits.float()

    def forward(self, tokens: Tensor, **arguments: Any) -> Tensor:
        """Return logits [rows, time, labels] for rows that already contain their special tokens."""
        batch = Batch(
            name="",
            tokens=tokens,
            targets=tokens,
            prefix=self.layout.prefix(tokens),
            segments=self.segments(tokens, self.languages.names[0]),
        )
        return self._head(self.hidden(dataclasses.replace(batch, **arguments)))

    def _decode(self, logits: Tensor, word_counts: list[int]) -> list[list[str]]:
        """Return each sentence's tags, given the logits [words, labels] of all in turn."""
        sentences = []
        for sentence_logits in logits.detach().cpu().split(word_counts):
            if self.viterbi:
                label_ids = self.viterbi.confident(sentence_logits.numpy())
            else:
                label_ids = sentence_logits.argmax(1).tolist()
            tags = [self.labels[label_id] for label_id in label_ids]
            sentences.append(to_bio(tags) if self.is_bio else tags)
        return sentences

    def _spans(self, tags: Sequence[str]) -> list[Span]:
        return spans_in(self._spelling.to_bio(tags)) if self._spelling else []

    # Validation

    def _count_matches(
        self, logits: Tensor, gold: Tensor, word_counts: list[int]
    ) -> dict[str, Tensor]:
        counts: Counter[str] = Counter()
        predictions = self._decode(logits, word_counts)
        for predicted_tags, targets in zip(predictions, gold.split(word_counts), strict=True):
            gold_tags = [self._gold_tags[target] for target in targets.tolist()]
            counts.update(count_words(predicted_tags, gold_tags))
            if self.has_spans:
                counts.update(count_spans(self._spans(predicted_tags), self._spans(gold_tags)))
            else:
                counts.update(count_labels(gold_tags))
        return {name: torch.tensor(count) for name, count in counts.items()}

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        totals = Counter({name: int(count) for name, count in counts.items()})
        if self.has_spans:
            return word_scores(totals) | span_scores(totals)
        return word_scores(totals) | label_scores(totals)

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        """Keep each sentence's tags, if asked to. The scores come with the loss."""
        if not request.keeps_rows:
            return {}
        rows_by_language: dict[str, list[TaggedRow]] = {}
        for source, block in corpus.blocks(lambda source: source.kind == TagFormat.layout):
            rows_by_language.setdefault(source.languages[0], []).extend(block.payload)
        for language, rows in rows_by_language.items():
            written = [row.tags if self.is_bio else row.written_tags for row in rows]
            names = sorted(set(itertools.chain(*written)))
            as_label = dict(zip(names, _named_by_labels(names, self.labels), strict=True))
            options = request.decoding(lang=language if self.options.lang_embed else None)
            results = self.tag([row.words for row in rows], options)
            request.rows[f"tag/{language}"] = ScoredRows(
                inputs=[[" ".join(row.words)] for row in rows],
                outputs=[self._as_line(tagged.tags) for tagged in results],
                references=[[self._as_line([as_label[tag] for tag in tags])] for tags in written],
            )
        return {}

    def _as_line(self, tags: Sequence[str]) -> str:
        """Join a sentence's tags by spaces. Those of spans are written in BIO."""
        if self._spelling:
            tags = self._spelling.to_bio(tags)
        return " ".join(tag.replace(" ", "_") for tag in tags)

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        pieces, targets = sides
        word_pieces: list[list[int]] = []
        tags = []
        for piece, target in zip(pieces, targets, strict=True):
            if piece == self.tokenizer.pad_id:
                break
            if target != NO_TARGET:
                word_pieces.append([piece])
                tags.append(self._gold_tags[target])
            elif word_pieces:
                word_pieces[-1].append(piece)
        # The prompt is split at spaces, and must then have one word for each tag.
        words = [self.tokenizer.decode(ids).replace(" ", "") or "?" for ids in word_pieces]
        return Example(" ".join(words), " ".join(tags))

    # Inference

    @torch.inference_mode()
    def tag_texts(self, texts: Sequence[str], options: GenerateOptions) -> list[Tagged]:
        """Tag raw texts, whose words are split as those of training were."""
        _refuse_long(map(len, texts))
        places = []
        for text in texts:
            if options.as_is:
                places.append([word.span() for word in re.finditer(r"\S+", text)])
            else:
                places.append(self._split_raw_text(text))
        sentences = []
        for text, offsets in zip(texts, places, strict=True):
            sentences.append([text[start:end] for start, end in offsets])
        results = []
        for tagged, text, offsets in zip(self.tag(sentences, options), texts, places, strict=True):
            results.append(dataclasses.replace(tagged, sentence=text, offsets=offsets))
        return results

    @cached_property
    def _split_raw_text(self) -> RawTextSplitter:
        counts = self.languages.counts
        seen = [] if counts is None else counts.sum(0).nonzero().tolist()
        pieces = [text.strip() for text in self.tokenizer.decode_rows(seen)]
        return RawTextSplitter(self.options.word_shapes, self.languages.names[0], pieces)

    def tag(self, sentences: Sequence[Sequence[str]], options: GenerateOptions) -> list[Tagged]:
        """Tag sentences that are already split into words."""
        options.refuse_ensemble("tag")
        if options.num_samples > 1 or options.asks_for_sampling:
            raise OptionError("tags are not sampled. Leave out --num-samples and --temperature.")
        checked_sentences = [list(map(checked, words)) for words in sentences]
        _refuse_long(sum(map(len, words)) for words in checked_sentences)
        encoded = split_words(self.tokenizer, checked_sentences)

        tags_by_index: dict[int, list[str]] = {}
        for language, indices in self._plan_batches(encoded, options):
            batch_tags = self._tag_batch([encoded[index] for index in indices], language)
            tags_by_index.update(zip(indices, batch_tags, strict=True))

        results = []
        for index, words in enumerate(sentences):
            tags = tags_by_index.get(index, [])  # an empty sentence is in no batch
            results.append(Tagged(list(words), tags, self._spans(tags)))
        return results

    def _plan_batches(
        self, sentences: Sequence[Pieces], options: GenerateOptions
    ) -> Iterator[tuple[str, list[int]]]:
        """Yield each batch's language, and the indices of its sentences, of similar length."""
        by_length = sorted(range(len(sentences)), key=lambda index: len(sentences[index].ids))
        by_language: dict[str, list[int]] = {}
        for index in by_length:
            ids = sentences[index].ids
            if ids:
                language = self.layout.input_language(ids, options)
                by_language.setdefault(language, []).append(index)
        for language, indices in by_language.items():
            for start in range(0, len(indices), options.batch_size):
                yield language, indices[start : start + options.batch_size]

    def _tag_batch(self, sentences: Sequence[Pieces], language: str) -> list[list[str]]:
        rows = []
        word_counts = []
        is_first_piece = []
        for sentence in sentences:
            rows.append(torch.tensor(sentence.ids))
            word_counts.append(len(sentence.sizes))
            for piece_count in sentence.sizes:
                is_first_piece += [True] + [False] * (piece_count - 1)
        logits = self._word_logits(rows, torch.tensor(is_first_piece), language)
        return self._decode(logits, word_counts)

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        return None if options.to else TAG

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        texts = [request.text for request in requests]
        return [[tagged.output()] for tagged in self.tag_texts(texts, options)]


def _refuse_long(lengths: Iterable[int]) -> None:
    if any(length > LONGEST_LINE for length in lengths):
        raise DataError(
            f"a text to tag has over {LONGEST_LINE:,} characters. Split it into sentences."
        )


def _first_words(texts: Sequence[TaggedText], tokenizer: Tokenizer) -> list[str]:
    """Return enough of the training words to show how they were split."""
    words = []
    for text in texts:
        starts = np.flatnonzero(text.tags[:_PIECES_FOR_SHAPES] != NO_TARGET).tolist()
        pieces = text.pieces[:_PIECES_FOR_SHAPES].tolist()
        rows = [pieces[start:end] for start, end in itertools.pairwise(starts)]
        # WordPiece decodes every mark with spaces around it.
        words += [word.replace(" ", "") for word in tokenizer.decode_rows(rows)]
    return words


# The set of labels


def _tagged_texts(corpus: Corpus) -> list[TaggedText]:
    return [text for _, text in corpus.encoded(TagFormat.layout)]


def _labels_of(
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


def _named_by_labels(tags: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Read the tags as indices into `labels` if all are, as in Hugging Face's data sets.

    Otherwise spans' tags get the labels' capitals, since one file's B-per is another's B-PER.
    """
    if all(tag.isdecimal() and tag not in labels and int(tag) < len(labels) for tag in tags):
        return [labels[int(tag)] for tag in tags]
    if not are_bio(labels):
        return list(tags)
    spellings = {label.lower(): label for label in labels} | {label: label for label in labels}
    return [spellings.get(tag) or spellings.get(tag.lower(), tag) for tag in tags]
