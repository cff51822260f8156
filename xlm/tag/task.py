"""Token classification: one tag for each word, predicted at its first piece as in transformers."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import Evaluation, ScoredRows
from xlm.data.dataset import Corpus
from xlm.data.files import LONGEST_LINE
from xlm.data.iterators import BucketIterator, Ids, Spans
from xlm.data.tagged.schemes import are_bio, spelling_of_labels
from xlm.errors import DataError, OptionError, listed, warn
from xlm.inference.words import Pieces, in_windows, split_words
from xlm.metrics.base import ACCURACY, NGRAMS, Metric
from xlm.nn.loss import Loss
from xlm.nn.ops import dropout, to_device
from xlm.tag.data import TagFormat, TaggedRow, TaggedText
from xlm.tag.labels import labels_of, named_by_labels, tagged_texts
from xlm.tag.ngrams import NgramTagger, Sentences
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
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import Data
from xlm.tasks.layout import LabelledLayout
from xlm.tasks.mixing import NETWORK_ALONE, MixingTask, Mixture
from xlm.text.tokenizer import Tokenizer, checked

TAG = "tag words"  # the task's job in `generate`

_MOST_WINDOWS = 4  # a longer sentence is trained on in parts, so that a batch stays small
_PIECES_FOR_SHAPES = 100_000  # of each source
_WINDOWS_AT_ONCE = 64  # outside training, where a sentence may have any length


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


class _Rows(NamedTuple):
    """One language's sentences, as their files have them."""

    words: list[list[str]]
    tags: list[list[str]]  # named as the model's labels are


class Tagger(MixingTask):
    data = TagFormat
    layout_class = LabelledLayout
    metrics = (F1, PRECISION, RECALL, NGRAMS)
    exports_as = "tagger"
    predicts_tokens = False
    usual_mixture = Mixture(0.5, 0.5)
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
        texts = tagged_texts(data.train)
        labels = options.labels or labels_of(texts, init, has_columns=bool(options.columns))
        metric = F1 if spelling_of_labels(labels) else ACCURACY
        shapes = word_shapes(_first_words(texts, data.tokenizer))
        return {
            "labels": labels,
            "word_shapes": shapes,
            "best_metric": f"valid/{metric.name}",
            **cls.ngram_defaults(data.tokenizer),
        }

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
        return [self._feed(text) for text in tagged_texts(corpus)]

    def _feed(self, text: TaggedText) -> Feed:
        names = text.names if self.is_bio else text.written_names
        text = dataclasses.replace(text, names=named_by_labels(names, self.labels))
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
            word_counts = is_first_piece.sum(1).tolist()
            gold_tags = []
            for row in gold.split(word_counts):
                gold_tags.append([self._gold_tags[target] for target in row.tolist()])
            matches = self._count_matches(self._decode(logits, word_counts), gold_tags)
            counts = {name: torch.tensor(count) for name, count in matches.items()}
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
            if self.viterbi and len(sentence_logits):
                label_ids = self.viterbi.confident(sentence_logits.numpy())
            else:
                label_ids = sentence_logits.argmax(1).tolist()
            tags = [self.labels[label_id] for label_id in label_ids]
            sentences.append(to_bio(tags) if self.is_bio else tags)
        return sentences

    def _spans(self, tags: Sequence[str]) -> list[Span]:
        return spans_in(self._spelling.to_bio(tags)) if self._spelling else []

    # Validation

    def _count_matches(self, predicted: Sentences, gold: Sentences) -> Counter[str]:
        """Take the tags of each sentence."""
        counts: Counter[str] = Counter()
        for predicted_tags, gold_tags in zip(predicted, gold, strict=True):
            counts.update(count_words(predicted_tags, gold_tags))
            if self.has_spans:
                counts.update(count_spans(self._spans(predicted_tags), self._spans(gold_tags)))
            else:
                counts.update(count_labels(gold_tags))
        return counts

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        return self._scores_of(Counter({name: int(count) for name, count in counts.items()}))

    def _scores_of(self, counts: Counter[str]) -> dict[str, float]:
        if self.has_spans:
            return word_scores(counts) | span_scores(counts)
        return word_scores(counts) | label_scores(counts)

    def needs_evaluating(self, wanted: Collection[Metric]) -> bool:
        # The pass that computes the loss has scored the network alone.
        is_outdated = any(metric in wanted for metric in (ACCURACY, F1, PRECISION, RECALL))
        return (self.is_mixed and is_outdated) or super().needs_evaluating(wanted)

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        """Score the n-grams and, if they are part of the model, the whole and the network alone."""
        scores: dict[str, float | str] = {}
        for language, rows in self._rows_by_language(corpus).items():
            subject = f"tag/{language}"
            word_counts = [len(words) for words in rows.words]
            parts = {}  # their logits
            if self.ngram_model:
                parts["ngrams"] = self.ngram_model.logits(rows.words)
            whole = {}
            if self.is_mixed or request.keeps_rows:
                options = request.decoding(lang=language if self.options.lang_embed else None)
                of_network = self._network_logits(rows.words, options)
                if self.is_mixed:
                    parts["network"] = of_network
                tags = self._decode(self._mixed(of_network, rows.words), word_counts)
                whole = self._scores_of(self._count_matches(tags, rows.tags))
                request.rows[subject] = ScoredRows(
                    inputs=[[" ".join(words)] for words in rows.words],
                    outputs=[self._as_line(sentence) for sentence in tags],
                    references=[[self._as_line(sentence)] for sentence in rows.tags],
                )
            for part, logits in parts.items():
                tags = self._decode(logits, word_counts)
                of_part = self._scores_of(self._count_matches(tags, rows.tags))
                for name in (ACCURACY.name, F1.name):
                    if name in of_part:
                        scores[f"{subject}/{name}_{part}"] = of_part[name]
            for name, score in whole.items():
                scores[f"{subject}/{name}"] = score
        return scores

    def _rows_by_language(self, corpus: Corpus) -> dict[str, _Rows]:
        payloads: dict[tuple[str, str], list[TaggedRow]] = {}  # by language and source
        for source, block in corpus.blocks(lambda source: source.kind == TagFormat.layout):
            for row in block.payload:
                payloads.setdefault((source.languages[0], source.name), []).append(row)
        rows_by_language: dict[str, _Rows] = {}
        for (language, _), payload in payloads.items():
            written = [row.tags if self.is_bio else row.written_tags for row in payload]
            names = sorted(set(itertools.chain(*written)))
            as_label = dict(zip(names, named_by_labels(names, self.labels), strict=True))
            rows = rows_by_language.setdefault(language, _Rows([], []))
            for row, tags in zip(payload, written, strict=True):
                rows.words.append(row.words)
                rows.tags.append([as_label[tag] for tag in tags])
        return rows_by_language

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

    # The n-grams

    def read_ahead(self, corpus: Corpus) -> None:
        self._rows_by_language(corpus)

    def count_ngrams(self, train: Corpus, valid: Corpus) -> dict[str, Any]:
        train_rows = self._rows_by_language(train)
        sentences = []
        targets: list[list[int]] = []
        for rows in train_rows.values():
            sentences += rows.words
            targets += map(self._label_ids, rows.tags)
        model = NgramTagger.fit(sentences, targets, len(self.labels))

        mixture = NETWORK_ALONE
        valid_rows = self._rows_by_language(valid)
        languages = self._judging_languages(valid_rows, train_rows)
        if languages:
            of_network = []
            sentences = []
            tags: list[str] = []
            for language in languages:
                rows = valid_rows[language]
                options = GenerateOptions(lang=language if self.options.lang_embed else None)
                of_network.append(self._network_logits(rows.words, options))
                sentences += rows.words
                tags += itertools.chain(*rows.tags)
            gold = torch.tensor(self._label_ids(tags))
            is_usable = (gold != NO_TARGET) & (model.familiarity(sentences) > 0)  # [words]
            if is_usable.any():
                logits = (torch.cat(of_network)[is_usable], model.logits(sentences)[is_usable])
                mixture = self._choose_mixture(*logits, gold[is_usable])
        return {"ngrams": model.to_state(), "mixture": list(mixture)}

    def _label_ids(self, tags: Sequence[str]) -> list[int]:
        return [self.labels.index(tag) if tag in self.labels else NO_TARGET for tag in tags]

    @property
    def ngram_model(self) -> NgramTagger | None:
        state = self.calibration.get("ngrams")
        return NgramTagger.from_state(state) if state else None

    def _mixed(self, of_network: Tensor, sentences: Sentences) -> Tensor:
        """Return the whole model's logits [words, labels]. In a foreign text, the network's."""
        model = self.ngram_model
        if model is None or not self.is_mixed or not len(of_network):
            return of_network
        mixed = self.mixture.logits(of_network, model.logits(sentences))
        return of_network + model.familiarity(sentences)[:, None] * (mixed - of_network)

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
        of_network = self._network_logits(checked_sentences, options)
        logits = self._mixed(of_network, checked_sentences)
        tags_by_sentence = self._decode(logits, [len(words) for words in sentences])
        results = []
        for words, tags in zip(sentences, tags_by_sentence, strict=True):
            results.append(Tagged(list(words), tags, self._spans(tags)))
        return results

    def _network_logits(self, sentences: Sentences, options: GenerateOptions) -> Tensor:
        """Return [words, labels] on the CPU, for the words of all sentences in turn."""
        encoded = split_words(self.tokenizer, sentences)
        no_words = torch.empty(0, len(self.labels))  # an empty sentence is in no batch
        logits = [no_words] * len(encoded)
        for language, indices in self._plan_batches(encoded, options):
            batch = [encoded[index] for index in indices]
            for index, of_sentence in zip(indices, self._logits_of(batch, language), strict=True):
                logits[index] = of_sentence
        return torch.cat([no_words, *logits])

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

    def _logits_of(self, sentences: Sequence[Pieces], language: str) -> Sequence[Tensor]:
        """Return [words, labels] for each sentence of one batch."""
        rows = []
        word_counts = []
        is_first_piece = []
        for sentence in sentences:
            rows.append(torch.tensor(sentence.ids))
            word_counts.append(len(sentence.sizes))
            for piece_count in sentence.sizes:
                is_first_piece += [True] + [False] * (piece_count - 1)
        logits = self._word_logits(rows, torch.tensor(is_first_piece), language)
        return torch.split(logits.cpu(), word_counts)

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
