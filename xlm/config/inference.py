"""The options of `xlm generate`, `embed` and `evaluate`, which the methods of `Model` take too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from xlm.config.fields import Options, option
from xlm.config.train import COLUMNS_HELP, ENCODING_HELP, TRUST_DATA_HELP, check_encoding
from xlm.errors import OptionError

DEFAULT_TEMPERATURE = 0.8
DEFAULT_BEAM = 5
MOST_BEAM = 1000  # each hypothesis has a KV cache of its own
DEFAULT_NEW_TOKENS = 100

ADAPTER_HELP = (
    "adapter to use: one of the model's, or a file from `xlm export --as adapter` "
    "(default: those that its last run trained)"
)
_CALIBRATED = "(default: as calibrated in training, else none)"


class SearchOptions(Options):
    """How `generate` and `evaluate` alike search for an output."""

    # fmt: off
    length_penalty: float = option(
        1.0, "beam search ranks by log-probability / length^penalty", group="Search", least=0,
        most=50)
    no_repeat_ngram: int | None = option(
        None, f"never write the same N tokens twice; 0 allows it {_CALIBRATED}", "N", least=0,
        most=1000)
    min_length_ratio: float | None = option(
        None, f"a translation has at least R times its source's tokens {_CALIBRATED}", "R", least=0,
        most=100)
    max_length_ratio: float | None = option(
        None, "a translation has at most R times its source's tokens", "R", above=0, most=100,
        default_help="three times, or what the training pairs need, and ten more")
    off_target_penalty: float | None = option(
        None, "keep a translation from tokens that are commoner in the source's language; 1 is "
        f"usual {_CALIBRATED}", "W", least=0, most=100)
    lexicon_weight: float | None = option(
        None, "weight of a translator's lexicon against its network, for a common word; 0 is the "
        "network alone (default: as calibrated in training, else less for more training text)", "W",
        least=0, most=1)
    coverage_penalty: float | None = option(
        None, "with a lexicon, what a translation's log-probability loses for each word that it "
        "leaves out (default: as calibrated in training, else less for more training text)", "W",
        least=0, most=100)
    ensemble: tuple[str, ...] = option(
        (), "average the probabilities of further checkpoints with the same vocabulary", "CKPT")

    glossary: str | None = option(
        None, "a table of terms, each with the translation that it must get; a term alone is left "
        "untranslated", "FILE", group="Raw text")
    as_is: bool = option(
        False, "the input is prepared already: a translator reads it whole and unchanged, and a "
        "tagger splits it only at spaces")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_length_ratio or 0) > (self.max_length_ratio or 100):
            raise OptionError("--min-length-ratio is above --max-length-ratio.")
        if self.as_is and self.glossary:
            raise OptionError("--as-is changes nothing in the input, so it takes no --glossary.")

    def refuse_ensemble(self, job: str) -> None:
        if self.ensemble:
            raise OptionError(f"--ensemble is for writing text token by token, not to {job}.")


class GenerateOptions(SearchOptions):
    # fmt: off
    to: str | None = option(
        None, "language to translate into (default: the first that the model learnt for the "
        "input's language)", "LANG", group="Languages")
    lang: str | None = option(
        None, "language of the input, where the model needs it (default: guessed)", "LANG")

    adapter: str | None = option(None, ADAPTER_HELP, "NAME|FILE", group="Adapters and templates")
    template: str | None = option(
        None, "template to use, if the model has several (default: the one that fits)", "NAME")

    max_new_tokens: int | None = option(
        None, f"longest output (default: {DEFAULT_NEW_TOKENS}; for a translation, see "
        "--max-length-ratio; for a record, the longest in training)", group="Decoding", least=1,
        most=100_000)
    min_new_tokens: int = option(
        1, "shortest output; a continuation runs on over line ends to reach it", least=0,
        most=100_000)
    temperature: float | None = option(
        None, "sampling temperature; 0 is greedy, and several give outputs at each (default: "
        f"{DEFAULT_TEMPERATURE} for continuing; translating uses beam search)", least=0,
        several=True)
    top_k: int | None = option(None, "sample among the K likeliest tokens; 0 is all", "K", least=0)
    top_p: float | None = option(
        None, "nucleus sampling: among the likeliest tokens that add up to P", "P", above=0, most=1)
    repetition_penalty: float = option(
        1.0, "above 1 discourages repeating tokens", least=1e-9, most=1e9)
    beam: int | None = option(
        None, f"beam size; 1 is greedy (default: {DEFAULT_BEAM} for translating; for a record, its "
        "template's)", least=1, most=MOST_BEAM)
    num_samples: int = option(
        1, "outputs per input: samples, or a beam's best", least=1, most=100_000)
    seed: int | None = option(None, "random seed, for repeatable sampling", least=0)
    batch_size: int = option(
        32, "inputs decoded together; the output does not depend on it", least=1)

    candidates: int = option(5, "tokens to list for each <mask>", group="Filling masks", least=1)
    # fmt: on

    @classmethod
    def each_of(cls, values: Mapping[str, Any]) -> list[Self]:
        """Return the options once for each value of --temperature, which may be a list."""
        temperatures = values.get("temperature")
        if not isinstance(temperatures, list | tuple):
            temperatures = [temperatures]
        if not temperatures:
            temperatures = [None]
        return [cls.of({**values, "temperature": value}) for value in temperatures]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beam and self.asks_for_sampling:
            raise OptionError(
                "--beam searches, while --temperature, --top-k and --top-p sample. Choose one."
            )
        if self.max_new_tokens and self.min_new_tokens > self.max_new_tokens:
            raise OptionError("--min-new-tokens is above --max-new-tokens.")
        most_outputs = self.beam
        if not self.beam and self.temperature == 0:  # greedy
            most_outputs = 1
        if most_outputs and self.num_samples > most_outputs:
            raise OptionError(
                f"this search cannot give --num-samples {self.num_samples} different outputs. "
                f"Use --beam {self.num_samples}, or sample with a --temperature above 0."
            )

    @property
    def asks_for_sampling(self) -> bool:
        return self.temperature != 0 and bool(self.temperature or self.top_k or self.top_p)


class EmbedOptions(Options):
    # fmt: off
    layer: int = option(
        -1, "layer to average: 0 is the embeddings, and -1 the last", group="Embeddings")
    words: bool = option(False, "a vector for each word, split at spaces, instead of each line")
    center: bool = option(False, "subtract the mean embedding of the input, for each language")
    lang: str | None = option(
        None, "language of all the input (default: guessed for each text, among the model's "
        "languages)", "LANG")
    batch_size: int = option(64, "texts read together; the result does not depend on it", least=1)
    adapter: str | None = option(None, ADAPTER_HELP, "NAME|FILE")
    # fmt: on


class LexiconOptions(Options):
    # fmt: off
    to: str | None = option(
        None, "language of the translations (default: that of the model's first direction)", "LANG",
        group="Languages")
    lang: str | None = option(None, "language of the listed words", "LANG")
    adapter: str | None = option(None, ADAPTER_HELP, "NAME|FILE")
    # fmt: on


class EvaluateOptions(SearchOptions):
    # fmt: off
    metrics: tuple[str, ...] = option(
        (), "metrics to compute, such as loss, accuracy, bleu, chrf, chrf++, floors or retrieval "
        "(default: all that the model and the data allow; for records, the template's)", "METRIC",
        group="Scores")
    center: bool = option(True, "for retrieval, subtract each language's mean embedding first")
    to: str | None = option(None, "for bleu and chrf, translate only into this language", "LANG")
    beam: int | None = option(
        None, f"beam size; 1 is greedy (default: {DEFAULT_BEAM}, or a template's own)", least=1,
        most=MOST_BEAM)
    batch_size: int = option(
        32, "sequences read together; the scores do not depend on it", least=1)
    adapter: str | None = option(None, ADAPTER_HELP, "NAME|FILE")

    columns: tuple[str, ...] = option((), COLUMNS_HELP, "COLUMN", group="Data", numbered=True)
    encoding: str | None = option(None, ENCODING_HELP, "NAME")
    trust_data: bool = option(False, TRUST_DATA_HELP)
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)


@dataclass(frozen=True)
class ScoredRows:
    """What a model wrote for the rows of some data, in their order."""

    inputs: Sequence[Sequence[str]]  # one text a row, or the two of a pair
    outputs: Sequence[str]
    references: Sequence[Sequence[str]]  # one or more a row


class Evaluation(EvaluateOptions):
    """The request passed to `Task.evaluate`. Empty `metrics` means the task's default ones."""

    # Validation computes only --best-metric: on its OBJECTIVE/LANG, and on up to `limit` rows.
    subject: str | None = None
    limit: int | None = None
    keeps_rows: bool = False  # whether `rows` is wanted, even if no score needs them

    @cached_property
    def rows(self) -> dict[str, ScoredRows]:
        """A task puts here what it has scored, by OBJECTIVE/LANG."""
        return {}

    def decoding(self, **more: Any) -> GenerateOptions:
        shared = (*SearchOptions.declared(), "beam", "batch_size")
        return GenerateOptions.of({name: getattr(self, name) for name in shared} | more)
