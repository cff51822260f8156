"""`Task`, the base class of training objectives, with defaults for its optional methods."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import torch
from torch import Tensor, nn

from xlm.config import EmbedOptions, GenerateOptions, TrainOptions, options_class
from xlm.config.inference import Evaluation
from xlm.data.dataset import Corpus
from xlm.data.formats import DataFormat
from xlm.data.iterators import BPTTIterator, BucketIterator
from xlm.data.languages import UNDETERMINED, UNNAMED_PAIR, Languages
from xlm.errors import OptionError
from xlm.metrics.base import Metric
from xlm.nn.loss import Loss, perplexity
from xlm.nn.ops import to_device
from xlm.nn.transformer import ARCHITECTURES, Transformer, TransformerConfig
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import AutoRules, Data
from xlm.tasks.layout import TextLayout
from xlm.text.tokenizer import Tokenizer

# Validation is batched and masked alike in every run, whatever the batch size and seed.
_VALIDATION_TOKENS = 2048
_LONGEST_EXAMPLE = 200  # characters
MIN_POSITIONS = 512
MOST_CONTROLS = 4  # special tokens around and between the two sides of a pair


def transformer_config(
    options: TrainOptions,
    vocab_size: int,
    languages: int,
    trained: TransformerConfig | None = None,
) -> TransformerConfig:
    """Return the config that the options describe, or adapt that of a `trained` model."""
    config = trained or _new_config(options)
    # A frozen vocabulary cannot grow, so the tokens that a task adds are its adapter's.
    base_size = trained.vocab_size if trained and options.freezes_base else vocab_size
    return dataclasses.replace(
        config,
        vocab_size=base_size,
        layers=options.layers,
        local_layers=tuple(n for n in config.local_layers if n < options.layers),
        adapters=tuple(options.adapters.items()),
        adapter_rows=vocab_size - base_size,
        segments=languages if options.lang_embed else config.segments,
        dropout=options.dropout,
        attention_dropout=options.attention_dropout,
        activation_dropout=options.activation_dropout,
    )


def _new_config(options: TrainOptions) -> TransformerConfig:
    switches, inner = ARCHITECTURES[options.architecture], options.hidden_dim
    longest = max(options.bptt_len, options.src_maxlen + options.tgt_maxlen) + MOST_CONTROLS
    return TransformerConfig(
        vocab_size=0,
        embed_dim=options.embed_dim,
        # A gated layer's three matrices at 2/3 width cost what two do. Matmuls favour eights.
        intermediate_size=8 * max(1, round(inner / 12)) if switches.is_gated else inner,
        layers=options.layers,
        heads=options.heads,
        segments=2 if options.architecture == "bert" else 0,
        tied_embed=options.tied_embed,
        norm_eps=1e-12 if switches.post_norm else 1e-5,
        architecture=options.architecture,
        positions=max(MIN_POSITIONS, longest) if switches.positions == "learned" else 0,
    )


def _extends(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


class Task(TextLayout, nn.Module):
    """An objective on a transformer, which it may share with other tasks.

    A subclass must define `batches`. It may add parameters, flags (`Options`) and `metrics`, and
    override `data` and `feeds` (what it reads), `losses` (what it minimizes), `scores` and
    `evaluate` (how it is scored), and `job` with `respond` (what `generate` does with it).
    """

    Options = TrainOptions  # subclass it for flags of the task's own
    data: ClassVar[type[DataFormat]] = DataFormat
    metrics: ClassVar[Sequence[Metric]] = ()  # of `scores` and `evaluate`; adds to base classes'
    defaults: ClassVar[Mapping[str, Any]] = {}  # for options that no flag or preset sets
    tuning_defaults: ClassVar[Mapping[str, Any]] = {}  # for --init of our own model, with Muon
    overlap: ClassVar[int] = 0  # tokens that each window of a stream repeats from the one before
    usage: ClassVar[str] = ""  # completes "It can …" when a prompt fits no task
    answers_with: ClassVar[str] = "text"  # the output's key in a jsonl row
    exports_as: ClassVar[str | None] = None  # kind of transformers model to export it as
    predicts_tokens: ClassVar[bool] = True  # if not, only the input's embeddings get a gradient
    max_fertility: ClassVar[float] = 0  # tokens per word; above it, --trim-vocab first extends
    decodes_batches: ClassVar[bool] = False  # whether `batches` uses the current weights
    budget_spent = 1.0  # with `decodes_batches`: the share of the run that is over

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
        kind = options_class(self.option_classes())
        if options is None or not options.declared().keys() >= kind.declared().keys():
            options = kind.of(vars(options) if options else {})
        self.options = dataclasses.replace(options, **options.convert(flags))
        if not isinstance(languages, Languages):
            unnamed = UNNAMED_PAIR if self.data_format().parallel else (UNDETERMINED,)
            names = tuple(languages) or unnamed
            languages = Languages(names, tuple(itertools.combinations(names, 2)))
        self.languages = languages
        self.calibration: Mapping[str, Any] = {}  # from `calibrate`, if the checkpoint has it
        self.tokenizer = tokenizer.with_controls(self.control_tokens(self.options, languages.pairs))
        self.transformer = transformer or Transformer(
            transformer_config(self.options, len(self.tokenizer), len(languages.names)),
            weight_init=self.options.weight_init,
            far_heads=self.needs_far_heads(self.options),
            target_position=self.options.target_position,
        )
        self._check_length()

    # Declarations of the class and its bases. A subclass may reuse the names, so types are checked.

    @classmethod
    def _declared(cls, name: str) -> list[Any]:
        return [vars(base)[name] for base in cls.__mro__ if name in vars(base)]

    @classmethod
    def option_classes(cls) -> list[type[TrainOptions]]:
        declared = cls._declared("Options")
        for each in (each for each in declared if not _extends(each, TrainOptions)):
            values = getattr(each, "__dict__", {}).values()
            if any(isinstance(x, dataclasses.Field) for x in values):
                raise OptionError(f"{cls.__name__}.Options must subclass xlm.Task.Options.")
        return [each for each in declared if _extends(each, TrainOptions)]

    @classmethod
    def data_format(cls) -> type[DataFormat]:
        declared = cls._declared("data")
        found: list[type[DataFormat]] = [x for x in declared if _extends(x, DataFormat)]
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

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> AutoRules | None:
        """Return the numbers that fit a new model to its text, or None to leave it unfitted."""
        return AutoRules()

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        """Return a new run's defaults that depend on its data. `init` is the --init model's."""
        return {}

    def longest_input(self) -> tuple[int, str]:
        """Return the maximum length of a batch's rows, and the flags that set it."""
        return self.options.bptt_len + len(self.frame.opening + self.frame.closing), "--bptt-len"

    @property
    def context(self) -> int:
        """The context length: the most tokens that the model was trained to read at once."""
        return max(self.longest_input()[0], self.transformer.config.context)

    def _check_length(self) -> None:
        (longest, flags), limit = self.longest_input(), self.transformer.config.positions
        if 0 < limit < longest:
            raise OptionError(
                f"this model has {limit} positions, and an input could have {longest} tokens, "
                f"control tokens included. Lower {flags} by {longest - limit}."
            )

    def ensemble(self, options: GenerateOptions) -> list[Transformer]:
        """Return the transformers that --ensemble adds to this task's own."""
        if not options.ensemble:
            return []
        from xlm.inference.ensemble import partners_of  # It opens checkpoints, which import tasks.

        return partners_of(self, options.ensemble)

    def describe(self) -> str:
        """Return this task's settings as a line for the run's header."""
        return ""

    # Training

    def feeds(self, corpus: Corpus) -> list[Feed]:
        """Return this task's batch sources. By default, one feed of text for each language."""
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
        """Return BucketIterator's keywords: the run's for training, fixed ones for evaluation."""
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
        """Build inputs and targets from a feed's padded ids. Use only `rng` for randomness."""
        raise NotImplementedError(f"{type(self).__name__} must define batches()")

    def losses(self, batch: Batch) -> dict[str, Loss]:
        """Return summed losses by OBJECTIVE/LANG. By default, cross-entropy on the targets."""
        wanted = batch.targets != NO_TARGET
        targets = to_device(batch.targets[wanted], self.transformer.device)
        hidden = self.hidden(batch, wanted)
        return {
            batch.name: self.transformer_for(batch).loss(hidden, targets, batch.label_smoothing)
        }

    def transformer_for(self, batch: Batch) -> Transformer:
        """Return the transformer for `batch`. A task with several adapters overrides this."""
        return self.transformer

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        """Return scores by metric, from a feed's mean `loss` and the sums of `Loss.counts`."""
        if "correct" not in counts:  # only the loss over the vocabulary counts these
            return {}
        scores = {"perplexity": perplexity(loss), "accuracy": int(counts["correct"]) / targets}
        if feed.bytes_per_token:
            scores["bits_per_byte"] = loss / math.log(2) / feed.bytes_per_token
        return scores

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        """Return the scores of the slow `metrics`, such as those that decode, by full name."""
        return {}

    def warnings(self, scores: Mapping[str, float]) -> list[str]:
        """Return what a validation's scores show to be going wrong."""
        return []

    def calibrate(self, corpus: Corpus) -> dict[str, Any]:
        """Fit decoding settings on validation data, for the best checkpoint to store."""
        return {}

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        """Build a sample prompt from one padded row of a feed."""
        return None

    def line_in(self, window: list[int]) -> str:
        """Return the longest line that starts within a window of text."""
        first, *rest = self.tokenizer.decode(window).split("\n")
        return (max(rest, key=len, default="").strip() or first.strip())[:_LONGEST_EXAMPLE]

    def hidden(self, batch: Batch, select: Tensor | None = None) -> Tensor:
        """Return the final hidden states: [rows, time, dim], or [n, dim] where `select` is true."""
        tokens, positions, segments, added = (
            tensor if tensor is None else to_device(tensor, self.transformer.device)
            for tensor in (batch.tokens, batch.positions, batch.segments, batch.added)
        )
        states: Tensor = self.transformer_for(batch)(
            tokens, prefix=batch.prefix, positions=positions, segments=segments, parts=batch.parts,
            added=added, select=select,
        )  # fmt: skip
        return states

    def segments(self, tokens: Tensor, language: str) -> Tensor | None:
        """Return `language`'s embedding index at every token, or None without --lang-embed."""
        return torch.full_like(tokens, self.segment(language)) if self.options.lang_embed else None

    # In a hand-written loop

    def prefix(self, tokens: Tensor) -> Tensor | None:
        """Return each row's bidirectional prefix length: by default, all but the padding."""
        return (tokens != self.tokenizer.pad_id).sum(1)

    def forward(self, tokens: Tensor, **arguments: Any) -> Tensor:
        """Return logits [rows, time, vocabulary]. `arguments` go to `Transformer.forward`."""
        defaults = {
            "prefix": self.prefix(tokens),
            "segments": self.segments(tokens, self.languages.names[0]),
        }
        return self.transformer.logits(self.transformer(tokens, **defaults | arguments))

    def loss(
        self, *sides: Tensor, languages: Sequence[str] = (), rng: torch.Generator | None = None
    ) -> Tensor:
        """Return the mean loss on a BPTTIterator's batch, or the sides of a BucketIterator's."""
        names = languages or self.languages.names[: len(sides)]
        batches = self.batches([side.cpu() for side in sides], names, rng)
        losses = [loss for batch in batches for loss in self.losses(batch).values()]
        count = sum(loss.count for loss in losses)
        return torch.stack([loss.total for loss in losses]).sum() / max(1, count)

    # In `generate`

    @classmethod
    def job(cls, prompt: str, options: GenerateOptions) -> str | None:
        """Name what this task would do with `prompt`, such as "fill masks", or return None."""
        return None

    @classmethod
    def priority(cls, prompt: str) -> int:
        """Return a priority. Of the tasks that have a job for `prompt`, the highest gets it."""
        return 0

    def trained_for(self, job: str) -> bool:
        return True

    def check_prompt(self, job: str, prompt: str, options: GenerateOptions) -> None:
        """Raise for a prompt that `respond` would refuse, so that a long file fails early."""

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        """Return `options.num_samples` outputs for each request."""
        raise NotImplementedError(f"{type(self).__name__} has a job, so it must define respond()")

    def blank_output(self) -> Output:
        """Return what stands for a blank line of --input."""
        return Output("", kind=self.answers_with)

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        """Return batches whose summed loss scores `text`, or None if this task cannot score it."""
        return None

    def generate_file(
        self, paths: Sequence[Path], flags: Mapping[str, Any], options: GenerateOptions
    ) -> Iterable[tuple[Output, str]] | None:
        """Handle an --input that is not one prompt a line: return each output, and its text."""
        return None

    def embed_file(
        self, paths: Sequence[Path], flags: Mapping[str, Any], options: EmbedOptions, to: BinaryIO
    ) -> str | None:
        """Embed an input that is not one text a line into `to`, and return a description."""
        return None

    # With --init and --adapter

    def keeps_weights(self, earlier: Mapping[str, Any]) -> bool:
        """Whether --init keeps this task's own weights from a run with the `earlier` options."""
        return True

    @classmethod
    def adapter_slots(cls, name: str, options: TrainOptions) -> dict[str, dict[str, Any]]:
        """Map each name that an adapter can serve to the options that select only that part."""
        return {name: {}}

    # In `xlm export`

    def export_obstacle(self) -> str | None:
        """Return why the `exports_as` class would not compute what this task does, if so."""
        return None

    def export_limits(self, kind: str) -> list[str]:
        """List, for the model card, what a transformers class of `kind` cannot do of this task."""
        return []

    def export_opening(self) -> list[int]:
        """Return the ids that a causal model's exported tokenizer puts before a prompt."""
        return self.opening()

    def written_controls(self) -> list[int]:
        """Return the ids of the special tokens that this task generates, besides <eos>."""
        return []
