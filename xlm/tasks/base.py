"""`Task`: what an objective defines, and the defaults for all that it may leave alone."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import torch
from torch import Tensor, nn

from xlm.compat import ReleasedTask
from xlm.config import EmbedOptions, GenerateOptions, TrainOptions
from xlm.config.inference import Evaluation
from xlm.config.resolve import options_class
from xlm.data.dataset import Corpus
from xlm.data.formats import DataFormat
from xlm.data.iterators import BPTTIterator, BucketIterator
from xlm.data.languages import UNDETERMINED, Languages
from xlm.data.sources import UNNAMED_PAIR
from xlm.errors import OptionError
from xlm.evaluation.metrics import Metric
from xlm.nn.loss import Loss, perplexity
from xlm.nn.ops import send
from xlm.nn.transformer import ARCHITECTURES, Transformer, TransformerConfig
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.layout import TextLayout
from xlm.text.tokenizer import Tokenizer

# Validation is batched and masked alike in every run, whatever the batch size and seed.
_VALIDATION_TOKENS = 2048
_LONGEST_EXAMPLE = 200  # characters
_USUAL_POSITIONS = 512
_MOST_CONTROLS = 4  # around and between the two sides of a pair


def transformer_config(
    options: TrainOptions,
    vocab_size: int,
    languages: int,
    trained: TransformerConfig | None = None,
) -> TransformerConfig:
    """The shape that the options describe, or that of a `trained` model."""
    config = trained or _new_config(options)
    # A frozen vocabulary cannot grow, so the tokens that a task adds are its adapter's.
    base_size = trained.vocab_size if trained and options.freezes_base else vocab_size
    return dataclasses.replace(
        config,
        vocab_size=base_size,
        adapters=tuple(options.adapters.items()),
        adapter_rows=vocab_size - base_size,
        segments=languages if options.lang_embed else config.segments,
        dropout=options.dropout,
        attention_dropout=options.attention_dropout,
        activation_dropout=options.activation_dropout,
    )


def _new_config(options: TrainOptions) -> TransformerConfig:
    switches, inner = ARCHITECTURES[options.architecture], options.hidden_dim
    longest = max(options.bptt_len, options.src_maxlen + options.tgt_maxlen) + _MOST_CONTROLS
    return TransformerConfig(
        vocab_size=0,
        embed_dim=options.embed_dim,
        # Three matrices of two thirds the width cost what two do; products like multiples of 8.
        gated_dim=8 * max(1, round(inner / 12)) if switches.activation == "swiglu" else inner,
        layers=options.layers,
        heads=options.heads,
        segments=2 if options.architecture == "bert" else 0,
        tied_embed=options.tied_embed,
        norm_eps=1e-12 if switches.post_norm else 1e-5,
        architecture=options.architecture,
        positions=max(_USUAL_POSITIONS, longest) if switches.positions == "learned" else 0,
    )


def _extends(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


class Task(TextLayout, ReleasedTask, nn.Module):
    """An objective on a transformer, which it may share with other tasks.

    A subclass must define `batches`. It may add parameters, flags (`Options`) and `metrics`, and
    override `data` and `feeds` (what it reads), `losses` (what it minimizes), `scores` and
    `evaluate` (how it is judged), and `job` with `respond` (what `generate` does with it).
    """

    Options = TrainOptions  # subclass it for flags of the task's own
    data: ClassVar[type[DataFormat]] = DataFormat
    metrics: ClassVar[Sequence[Metric]] = ()  # of `scores` and `evaluate`, beside its bases'
    defaults: ClassVar[Mapping[str, Any]] = {}  # for options that no flag or preset sets
    overlap: ClassVar[int] = 0  # tokens of context that lead each window of a stream
    kept_by_init: ClassVar[bool] = False  # whether --init of such a model implies this task
    usage: ClassVar[str] = ""  # completes "It can …" when a prompt fits no task
    answers_with: ClassVar[str] = "text"  # what a jsonl row calls its output
    exports_as: ClassVar[str | None] = None  # the kind of transformers class that does its job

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
        kind = options_class([type(self)])
        if options is None or not options.declared().keys() >= kind.declared().keys():
            options = kind.of(vars(options) if options else {})
        self.options = dataclasses.replace(options, **options.convert(flags))
        if not isinstance(languages, Languages):
            unnamed = UNNAMED_PAIR if self.data_format().parallel else (UNDETERMINED,)
            names = tuple(languages) or unnamed
            languages = Languages(names, tuple(itertools.combinations(names, 2)))
        self.languages = languages
        self.tokenizer = tokenizer.with_controls(self.control_tokens(self.options, languages.pairs))
        self.transformer = transformer or Transformer(
            transformer_config(self.options, len(self.tokenizer), len(languages.names)),
            far_heads=self.needs_far_heads(self.options),
        )
        self._check_length()

    # What the class and its bases declare. A subclass may use these names for something else.

    @classmethod
    def _declared(cls, name: str) -> list[Any]:
        return [vars(base)[name] for base in cls.__mro__ if name in vars(base)]

    @classmethod
    def option_classes(cls) -> list[type[TrainOptions]]:
        return [each for each in cls._declared("Options") if _extends(each, TrainOptions)]

    @classmethod
    def data_format(cls) -> type[DataFormat]:
        found: list[type[DataFormat]] = [
            x for x in cls._declared("data") if _extends(x, DataFormat)
        ]
        return found[0]

    @classmethod
    def all_metrics(cls) -> list[Metric]:
        listed = (each for each in cls._declared("metrics")[::-1] if isinstance(each, Sequence))
        return [metric for each in listed for metric in each if isinstance(metric, Metric)]

    # Setting up

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        """Raise OptionError for options that this task cannot train with."""

    @classmethod
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[tuple[str, str]]) -> list[str]:
        """Tokens to add to the vocabulary, given the corpus's language pairs."""
        return []

    @classmethod
    def control_words(cls, options: TrainOptions) -> dict[str, str]:
        """For those that a trained model lacks, the word that each starts as; "" is zeros."""
        return {}

    @classmethod
    def writes_controls(cls, options: TrainOptions) -> bool:
        """Whether any is a target, so that an adapter needs logits for them."""
        return False

    @classmethod
    def needs_far_heads(cls, options: TrainOptions) -> bool:
        """Whether some heads of a new model should not start out at a token's neighbours."""
        return False

    @classmethod
    def options_from_data(
        cls, options: TrainOptions, train: Corpus, init: TrainOptions | None
    ) -> dict[str, Any]:
        """Options that the data decides. `init` are those of the model that the run starts from."""
        return {}

    def longest_input(self) -> tuple[int, str]:
        """The most tokens that a row of a batch can have, and the flags that decide it."""
        return self.options.bptt_len + len(self.frame.opening + self.frame.closing), "--bptt-len"

    @property
    def context(self) -> int:
        """The most tokens that the model has been trained to read at once."""
        return max(self.longest_input()[0], self.transformer.config.context)

    def _check_length(self) -> None:
        (longest, flags), limit = self.longest_input(), self.transformer.config.positions
        if 0 < limit < longest:
            raise OptionError(
                f"this model has {limit} positions, and an input could have {longest} tokens, "
                f"control tokens included. Lower {flags} by {longest - limit}."
            )

    def describe(self) -> str:
        """What the run's header says about this task's settings."""
        return ""

    # Training

    def feeds(self, corpus: Corpus) -> list[Feed]:
        """What this task reads of a corpus. By default all text: one feed for each language."""
        length = self.options.bptt_len
        batching = self.batching()
        feeds = []
        for language in corpus.languages:
            windows: BucketIterator | BPTTIterator
            if self.options.lines == "records":
                windows = BucketIterator(corpus.records(language, length), **batching)
            else:
                rows = batching["batch_size"] or max(1, batching["batch_tokens"] // length)
                shared = {key: batching[key] for key in ("pad_id", "seed", "shuffle")}
                shared |= {"batch_size": rows, "bptt_len": length, "overlap": self.overlap}
                windows = BPTTIterator(corpus.stream(language), **shared)
            size = corpus.bytes_per_token(language)
            feeds.append(Feed((language,), windows, bytes_per_token=size))
        return feeds

    def batching(self) -> dict[str, Any]:
        """BucketIterator's keywords: the run's in training mode, fixed ones in evaluation mode."""
        options = self.options
        rows = options.batch_size if self.training else None
        tokens = options.tokens_per_update if self.training else _VALIDATION_TOKENS
        return {
            "batch_size": rows,
            "batch_tokens": None if rows else tokens,
            "pad_id": self.tokenizer.pad_id,
            "seed": options.seed,
            "shuffle": self.training,
        }

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """Inputs and targets for a feed's padded ids. Use only `rng` for randomness."""
        raise NotImplementedError(f"{type(self).__name__} must define batches()")

    def losses(self, batch: Batch) -> dict[str, Loss]:
        """Summed losses by OBJECTIVE/LANG. By default, cross-entropy wherever there is a target."""
        wanted = batch.targets != NO_TARGET
        targets = send(batch.targets[wanted], self.transformer.device)
        hidden = self.hidden(batch, wanted)
        return {
            batch.name: self.transformer_for(batch).loss(hidden, targets, batch.label_smoothing)
        }

    def transformer_for(self, batch: Batch) -> Transformer:
        """Only a task with several adapters has a choice."""
        return self.transformer

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        """By metric, from an objective's mean `loss` on a feed and the sums of `Loss.counts`."""
        if "correct" not in counts:  # which only the loss over the vocabulary counts
            return {}
        scores = {"perplexity": perplexity(loss), "accuracy": int(counts["correct"]) / targets}
        if feed.bytes_per_token:
            scores["bits_per_byte"] = loss / math.log(2) / feed.bytes_per_token
        return scores

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        """The scores of its slow `metrics`, such as those that need decoding, by whole name."""
        return {}

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        """A prompt from one padded row of a feed."""
        return None

    def line_in(self, window: list[int]) -> str:
        """The longest of the lines that start within a window of text."""
        first, *rest = self.tokenizer.decode(window).split("\n")
        return (max(rest, key=len, default="").strip() or first.strip())[:_LONGEST_EXAMPLE]

    def hidden(self, batch: Batch, select: Tensor | None = None) -> Tensor:
        """The last layer's states: [rows, time, dim], or [n, dim] where `select` is true."""
        tokens, positions, segments, added = (
            tensor if tensor is None else send(tensor, self.transformer.device)
            for tensor in (batch.tokens, batch.positions, batch.segments, batch.added)
        )
        states: Tensor = self.transformer_for(batch)(
            tokens, prefix=batch.prefix, positions=positions, segments=segments, parts=batch.parts,
            added=added, select=select,
        )  # fmt: skip
        return states

    def segments(self, tokens: Tensor, language: str) -> Tensor | None:
        """`language`'s embedding index at every token, if the model has language embeddings."""
        return torch.full_like(tokens, self.segment(language)) if self.options.lang_embed else None

    # In a hand-written loop

    def prefix(self, tokens: Tensor) -> Tensor | None:
        """How many tokens of each row attend both ways: by default, all but the padding."""
        return (tokens != self.tokenizer.pad_id).sum(1)

    def forward(self, tokens: Tensor, **arguments: Any) -> Tensor:
        """Logits [rows, time, vocabulary]; `arguments` are the transformer's."""
        defaults = {
            "prefix": self.prefix(tokens),
            "segments": self.segments(tokens, self.languages.names[0]),
        }
        return self.transformer.logits(self.transformer(tokens, **defaults | arguments))

    def loss(
        self, *sides: Tensor, languages: Sequence[str] = (), rng: torch.Generator | None = None
    ) -> Tensor:
        """The mean loss on a BPTTIterator's batch, or on the sides of a BucketIterator's."""
        names = languages or self.languages.names[: len(sides)]
        batches = self.batches([side.cpu() for side in sides], names, rng)
        losses = [loss for batch in batches for loss in self.losses(batch).values()]
        count = sum(loss.count for loss in losses)
        return torch.stack([loss.total for loss in losses]).sum() / max(1, count)

    # In `generate`

    @classmethod
    def job(cls, prompt: str, options: GenerateOptions) -> str | None:
        """What this task would do with `prompt`, as in "fill masks"; None if it is not for it."""
        return None

    @classmethod
    def priority(cls, prompt: str) -> int:
        """Of several tasks that have a job for `prompt`, the highest gets it."""
        return 0

    def trained_for(self, job: str) -> bool:
        return True

    def check_prompt(self, job: str, prompt: str, options: GenerateOptions) -> None:
        """Raise for a prompt that `respond` would refuse, before a long file is started on."""

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        """`options.num_samples` outputs for each request."""
        raise NotImplementedError(f"{type(self).__name__} has a job, so it must define respond()")

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        """Batches whose summed loss is the text's score; None if this task cannot score it."""
        return None

    def generate_file(
        self, paths: Sequence[Path], flags: Mapping[str, Any], options: GenerateOptions
    ) -> tuple[Output, str] | None:
        """For an --input that is not one prompt a line: the answer, and the text to write."""
        return None

    def embed_file(
        self, paths: Sequence[Path], flags: Mapping[str, Any], options: EmbedOptions, to: BinaryIO
    ) -> str | None:
        """For an input of `xlm embed` that is not one text a line: write it, and say what."""
        return None

    # With --init and --adapter

    def keeps_weights(self, earlier: Mapping[str, Any]) -> bool:
        """Whether its own weights go on from those of a run with the `earlier` options."""
        return True

    @classmethod
    def adapter_slots(cls, name: str, options: TrainOptions) -> dict[str, dict[str, Any]]:
        """What each of several adapters can serve, with the options that leave only that."""
        return {name: {}}

    # In `xlm export`

    def export_obstacle(self) -> str | None:
        """Why the class of `exports_as` would not compute what this task does."""
        return None

    def export_limits(self, kind: str) -> list[str]:
        """For the model card: what a transformers class of that `kind` cannot do of this task."""
        return []

    def export_opening(self) -> list[int]:
        """What the exported tokenizer of a causal model puts before a prompt."""
        return self.opening()

    def written_controls(self) -> list[int]:
        """The ids of the control tokens that it generates, beside <eos>."""
        return []
