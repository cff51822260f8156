"""`Task`, the base class of training objectives.

An update goes through three of its methods: `feeds` says where the text comes from, `batches` turns
some of it into inputs and targets, and `losses` runs the model on those.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from xlm.config import GenerateOptions, TrainOptions, options_class
from xlm.config.inference import Evaluation
from xlm.data.dataset import Corpus
from xlm.data.formats import DataFormat
from xlm.data.iterators import BPTTIterator, BucketIterator
from xlm.data.languages import UNDETERMINED, UNNAMED_PAIR, Languages
from xlm.errors import OptionError
from xlm.lexicon.lexicon import Lexicon
from xlm.metrics.base import Metric
from xlm.nn.loss import Loss, perplexity
from xlm.nn.ops import to_device
from xlm.nn.transformer import Transformer
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import AutoRules, Data
from xlm.tasks.layout import TokenLayout
from xlm.tasks.lengths import fitted_length, room_in
from xlm.tasks.model_config import transformer_config
from xlm.text.tokenizer import Tokenizer

# Validation is batched, and so masked, alike in every run, whatever the run's batch size.
_VALIDATION_BATCH_TOKENS = 2048


class Task(nn.Module):
    """An objective on a transformer, which it may share with other tasks.

    A subclass must define `batches`. Everything else has a default; docs/extending.md says what to
    override for what.
    """

    Options = TrainOptions  # Subclass it for flags of the task's own.
    data: ClassVar[type[DataFormat]] = DataFormat  # what it reads; this is plain text
    layout_class: ClassVar[type[TokenLayout]] = TokenLayout  # where its special tokens go
    metrics: ClassVar[Sequence[Metric]] = ()  # of `scores` and `evaluate`, beside its bases'
    defaults: ClassVar[Mapping[str, Any]] = {}  # for options that no flag or preset sets
    tuning_defaults: ClassVar[Mapping[str, Any]] = {}  # for --init of our own model, with Muon
    adapter_defaults: ClassVar[Mapping[str, Any]] = {}  # for an adapter on a frozen base
    exports_as: ClassVar[str | None] = None  # the kind of transformers model that it becomes
    predicts_tokens: ClassVar[bool] = True  # If not, only the input's embeddings get a gradient.
    decodes_batches: ClassVar[bool] = False  # whether `batches` uses the current weights

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: TrainOptions | None = None,
        *,
        languages: Sequence[str] | Languages = (),
        transformer: Transformer | None = None,
        **flags: Any,
    ) -> None:
        """`flags` are those of `xlm train`. Without a `transformer`, they size a new one."""
        super().__init__()
        self.options = self._complete_options(options, flags)
        self.languages = self._complete_languages(languages)
        controls = self.control_tokens(self.options, self.languages.pairs)
        self.tokenizer = tokenizer.with_controls(controls)
        self.transformer = self._new_transformer() if transformer is None else transformer
        self.layout = self.layout_class(
            self.tokenizer, self.languages, self.options, self.transformer.config
        )
        self._check_length()

        # Whoever trains or loads the model sets these.
        self.budget_spent = 1.0  # with `decodes_batches`: the share of the run that is over
        self.calibration: Mapping[str, Any] = {}  # what `calibrate` returned
        self.lexicons: Mapping[str, Lexicon] = {}  # a translator's, by direction, as in en-de
        self.ensemble: Sequence[Transformer] = ()  # the further models of --ensemble

    def _complete_options(
        self, options: TrainOptions | None, flags: Mapping[str, Any]
    ) -> TrainOptions:
        """Return `options` with this task's own fields, and with `flags` applied."""
        all_options = options_class(option_classes(type(self)))
        if options is None:
            options = all_options.of({})
        elif not options.declared().keys() >= all_options.declared().keys():
            options = all_options.of(vars(options))
        return dataclasses.replace(options, **options.convert(flags))

    def _complete_languages(self, languages: Sequence[str] | Languages) -> Languages:
        if isinstance(languages, Languages):
            return languages
        names = tuple(languages)
        if not names:
            names = UNNAMED_PAIR if self.data.parallel else (UNDETERMINED,)
        return Languages(names, pairs=tuple(itertools.combinations(names, 2)))

    def _new_transformer(self) -> Transformer:
        return Transformer(
            transformer_config(self.options, len(self.tokenizer), len(self.languages.names)),
            weight_init=self.options.weight_init,
            far_heads=self.needs_far_heads(self.options),
            target_position=self.options.target_position,
        )

    def _check_length(self) -> None:
        longest, flags = self.longest_input()
        positions = self.transformer.config.positions
        if positions and longest > positions:
            raise OptionError(
                f"this model has {positions} positions, and an input could have {longest} tokens, "
                f"control tokens included. Lower {flags} by {longest - positions}."
            )

    # Before there is a model

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        """Raise OptionError for options that this task cannot train with."""

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> AutoRules | None:
        """Return the numbers that fit a new model to its text, or None to leave it unfitted."""
        return AutoRules()

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        """Return a new run's defaults that depend on its data. `init` is the --init model's."""
        if options.lines != "records" or cls.data is not DataFormat:
            return {}
        # A record is read whole, since its end depends on its start.
        most = room_in(data.context)
        longest = options.bptt_len
        for language in data.train.languages:
            lengths = data.train.sentences(language).lengths + 1  # with its <eos>
            longest = max(longest, fitted_length(lengths, options.bptt_len, most))
        return {"bptt_len": longest} if longest > options.bptt_len else {}

    @classmethod
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[tuple[str, str]]) -> list[str]:
        """Return the special tokens to add to the vocabulary, given the language pairs."""
        return []

    @classmethod
    def control_words(cls, options: TrainOptions) -> dict[str, str]:
        """Map new special tokens to the words that initialize their embeddings; "" is zeros."""
        return {}

    @classmethod
    def writes_controls(cls, options: TrainOptions) -> bool:
        """Whether any added special token is a target, so that an adapter needs logits for it."""
        return False

    @classmethod
    def needs_far_heads(cls, options: TrainOptions) -> bool:
        """Whether a new model needs long-range heads, initialized without a local bias."""
        return False

    # What the task reads

    def describe(self) -> str:
        """Return this task's settings as a line for the run's header."""
        return ""

    def longest_input(self) -> tuple[int, str]:
        """Return the maximum length of a batch's rows, and the flags that set it."""
        frame = self.layout.frame
        return len(frame.opening) + self.options.bptt_len + len(frame.closing), "--bptt-len"

    def check_lengths(self, data: Data, chosen: Collection[str]) -> None:
        """Raise if a new run would lose much of its data to a limit that is not `chosen`."""

    def check_scored_lengths(self, corpus: Corpus) -> None:
        """Raise if the losses of `xlm evaluate` would leave out much of `corpus` as too long."""

    @property
    def context(self) -> int:
        """The context length: the most tokens that the model was trained to read at once."""
        longest, _ = self.longest_input()
        return max(longest, self.transformer.config.context)

    def feeds(self, corpus: Corpus) -> list[Feed]:
        """Return this task's batch sources. By default, one feed of text for each language."""
        feeds = []
        for language in corpus.languages:
            batches = self._text_batches(corpus, language)
            bytes_per_token = corpus.bytes_per_token(language)
            feeds.append(Feed((language,), batches, bytes_per_token=bytes_per_token))
        return feeds

    def _text_batches(self, corpus: Corpus, language: str) -> BucketIterator | BPTTIterator:
        """Cut the text into equal windows, unless each of its lines is a record of its own."""
        length = self.options.bptt_len
        batching = self.batching()
        if self.options.lines == "records":
            return BucketIterator(corpus.records(language, length), **batching)
        return BPTTIterator(
            corpus.stream(language),
            batch_size=batching["batch_size"] or max(1, batching["batch_tokens"] // length),
            bptt_len=length,
            overlap=self.layout.window_overlap,
            pad_id=batching["pad_id"],
            seed=batching["seed"],
            shuffle=batching["shuffle"],
        )

    def batching(self) -> dict[str, Any]:
        """Return BucketIterator's keywords: the run's for training, fixed ones for evaluation."""
        rows = None
        tokens = None
        if not self.training:
            tokens = _VALIDATION_BATCH_TOKENS
        elif self.options.batch_size:
            rows = self.options.batch_size
        else:
            tokens = self.options.tokens_per_update
        return {
            "batch_size": rows,
            "batch_tokens": tokens,
            "pad_id": self.tokenizer.pad_id,
            "seed": self.options.seed,
            "shuffle": self.training,
        }

    # An update

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """Build inputs and targets from a feed's padded ids. Use only `rng` for randomness."""
        raise NotImplementedError(f"{type(self).__name__} must define batches()")

    def losses(self, batch: Batch) -> dict[str, Loss]:
        """Return summed losses by OBJECTIVE/LANG. By default, cross-entropy on the targets."""
        transformer = self.transformer.through(batch.adapter)
        if batch.rdrop_weight:
            batch = batch.twice()
        has_target = batch.targets != NO_TARGET  # [rows, time]
        targets = to_device(batch.targets[has_target], transformer.device)  # [n]
        hidden = self.hidden(batch, select=has_target)  # [n, dim]
        loss = transformer.loss(hidden, targets, batch.label_smoothing, batch.rdrop_weight)
        if batch.rdrop_weight:  # A target counts once, beside those of other batches.
            loss = Loss(loss.total / 2, loss.count // 2, reported=loss.logged / 2)
        return {batch.name: loss}

    def hidden(self, batch: Batch, select: Tensor | None = None) -> Tensor:
        """Return the final hidden states: [rows, time, dim], or [n, dim] where `select` is true."""
        if batch.rows_at_once is None:
            return self._hidden(batch, select, to_device(batch.tokens, self.transformer.device))
        # The loss needs all rows, so each piece keeps only its result, and is run again for its
        # gradient. Its tokens go as an argument, so that their device repeats the same dropout.
        pieces = dataclasses.replace(batch, divisible=True).split(batch.rows_at_once)
        selects = [None] * len(pieces) if select is None else select.split(batch.rows_at_once)
        states = []
        for piece, piece_select in zip(pieces, selects, strict=True):
            tokens = to_device(piece.tokens, self.transformer.device)
            run = functools.partial(self._hidden, piece, piece_select)
            states.append(checkpoint(run, tokens, use_reentrant=False))
        return torch.cat(states)

    def _hidden(self, batch: Batch, select: Tensor | None, tokens: Tensor) -> Tensor:
        transformer = self.transformer.through(batch.adapter)

        def on_device(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else to_device(tensor, transformer.device)

        # The other arguments stay on the CPU, where reading them does not wait for a GPU.
        states: Tensor = transformer(
            tokens,
            positions=on_device(batch.positions),
            segments=on_device(batch.segments),
            added=on_device(batch.added),
            prefix=batch.prefix,
            parts=batch.parts,
            select=select,
        )
        return states

    def segments(self, tokens: Tensor, language: str) -> Tensor | None:
        """Return `language`'s embedding index at every token, or None without --lang-embed."""
        if not self.options.lang_embed:
            return None
        return torch.full_like(tokens, self.layout.segment(language))

    # Validation

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        """Return scores by metric, from a feed's mean `loss` and the sums of `Loss.counts`."""
        if "correct" not in counts:  # Only the loss over the vocabulary counts these.
            return {}
        scores = {"perplexity": perplexity(loss), "accuracy": int(counts["correct"]) / targets}
        if feed.bytes_per_token:
            scores["bits_per_byte"] = loss / math.log(2) / feed.bytes_per_token
        return scores

    def needs_evaluating(self, wanted: Collection[Metric]) -> bool:
        """Whether `evaluate` has to run for the `wanted` metrics."""
        return any(metric.slow and metric in wanted for metric in declared_metrics(type(self)))

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        """Return the scores of the slow `metrics`, such as those that decode, by full name."""
        return {}

    def warnings(self, scores: Mapping[str, float]) -> list[str]:
        """Return what a validation's scores show to be going wrong."""
        return []

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        """Build a sample prompt from one padded row of a feed."""
        return None

    def calibrate(self, corpus: Corpus) -> dict[str, Any]:
        """Fit decoding settings on validation data, for the best checkpoint to store."""
        return {}

    # In a hand-written loop

    def forward(self, tokens: Tensor, **arguments: Any) -> Tensor:
        """Return logits [rows, time, vocabulary]. `arguments` go to `Transformer.forward`."""
        arguments.setdefault("prefix", self.layout.prefix(tokens))
        arguments.setdefault("segments", self.segments(tokens, self.languages.names[0]))
        return self.transformer.logits(self.transformer(tokens, **arguments))

    def loss(
        self, *sides: Tensor, languages: Sequence[str] = (), rng: torch.Generator | None = None
    ) -> Tensor:
        """Return the mean loss on a BPTTIterator's batch, or the sides of a BucketIterator's."""
        languages = languages or self.languages.names[: len(sides)]
        totals = []
        count = 0
        for batch in self.batches([side.cpu() for side in sides], languages, rng):
            for loss in self.losses(batch).values():
                totals.append(loss.total)
                count += loss.count
        return torch.stack(totals).sum() / max(1, count)

    # In `generate` and `score`

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        """Name what this task would do with `prompt`, or return None to leave it to another."""
        return None

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        """Return `options.num_samples` outputs for each request. All have the same `job`."""
        raise NotImplementedError(f"{type(self).__name__} has a job, so it must define respond()")

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        """Return batches whose summed loss scores `text`, or None if this task cannot score it."""
        return None


def option_classes(task: type[Task]) -> list[type[TrainOptions]]:
    """Return the `Options` of a task and of its base classes. It takes the flags of them all."""
    classes = []
    for base in task.__mro__:
        if "Options" not in vars(base):
            continue
        options = vars(base)["Options"]
        if not (isinstance(options, type) and issubclass(options, TrainOptions)):
            raise OptionError(f"{task.__name__}.Options must subclass xlm.Task.Options.")
        classes.append(options)
    return classes


def declared_metrics(task: type[Task]) -> list[Metric]:
    """Return the `metrics` of a task's base classes, and then its own."""
    metrics: list[Metric] = []
    for base in reversed(task.__mro__):
        metrics += vars(base).get("metrics", ())
    return metrics
