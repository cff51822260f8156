"""The options of `xlm generate` that the methods of `Model` take too."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from xlm.config.fields import Options, option
from xlm.errors import OptionError

DEFAULT_TEMPERATURE = 0.8
DEFAULT_BEAM = 5
DEFAULT_NEW_TOKENS = 100

LANGUAGES, DECODING, FILLING = "Languages", "Decoding", "Filling masks"
ADAPTING = "Adapters and templates"


def adapter_option(group: str) -> Any:
    return option(
        None, group, "one of the model's adapters, or a file from `xlm export --as adapter` "
        "(default: those that its last run trained)", "NAME|FILE",
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(Options):
    # fmt: off
    to: str | None = option(
        None, LANGUAGES, "language to translate into (default: the first that the model learnt "
        "for the input's language)", "LANG")
    lang: str | None = option(
        None, LANGUAGES, "language of the input, where the model needs it (default: guessed)",
        "LANG")

    adapter: str | None = adapter_option(ADAPTING)
    template: str | None = option(
        None, ADAPTING, "which of the model's reads the input (default: the one that fits it)",
        "NAME")

    max_new_tokens: int | None = option(
        None, DECODING, f"longest output (default: {DEFAULT_NEW_TOKENS}; for a translation, three "
        "times the source plus 10; for a record, its template's limit)", least=1, most=100_000)
    min_new_tokens: int = option(
        1, DECODING, "shortest output; a continuation runs on over line ends to reach it",
        least=0, most=100_000)
    temperature: float | None = option(
        None, DECODING, "0 is greedy; several give outputs at each (default: "
        f"{DEFAULT_TEMPERATURE} for continuing; translating uses beam search)", least=0,
        several=True)
    top_k: int | None = option(
        None, DECODING, "sample among the K likeliest tokens; 0 is all", "K", least=0)
    top_p: float | None = option(
        None, DECODING, "sample among the likeliest tokens that add up to P", "P", above=0, most=1)
    repetition_penalty: float = option(
        1.0, DECODING, "above 1 discourages tokens already written", above=0)
    beam: int | None = option(
        None, DECODING, f"beam search of this width; 1 is greedy (default: {DEFAULT_BEAM} for "
        "translating; for a record, its template's)", least=1, most=1000)
    length_penalty: float = option(
        1.0, DECODING, "beam search ranks by log-probability / length^penalty", least=0)
    num_samples: int = option(
        1, DECODING, "outputs per input: samples, or a beam's best", least=1)
    seed: int | None = option(None, DECODING, "makes sampling repeatable", least=0)
    batch_size: int = option(
        32, DECODING, "inputs decoded together; the output does not depend on it", least=1)

    candidates: int = option(5, FILLING, "tokens to list for each <mask>", least=1)
    # fmt: on

    @classmethod
    def each_of(cls, values: Mapping[str, Any]) -> list[Self]:
        """One for each temperature."""
        given = values.get("temperature")
        temperatures = (given or [None]) if isinstance(given, list | tuple) else [given]
        return [cls.of({**values, "temperature": each}) for each in temperatures]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beam and self.asks_for_sampling:
            raise OptionError(
                "--beam searches, while --temperature, --top-k and --top-p sample. Choose one."
            )
        if self.max_new_tokens and self.min_new_tokens > self.max_new_tokens:
            raise OptionError("--min-new-tokens is above --max-new-tokens.")
        if self.num_samples > (self.beam or (1 if self.temperature == 0 else self.num_samples)):
            raise OptionError(
                f"this search cannot give --num-samples {self.num_samples} different outputs. "
                f"Use --beam {self.num_samples}, or sample with a --temperature above 0."
            )

    @property
    def asks_for_sampling(self) -> bool:
        return self.temperature != 0 and bool(self.temperature or self.top_k or self.top_p)
