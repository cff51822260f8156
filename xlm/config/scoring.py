"""The options of `xlm embed` and `xlm evaluate` that the methods of `Model` take too."""

from dataclasses import dataclass

from xlm.config.fields import Options, option
from xlm.config.generate import DEFAULT_BEAM, adapter_option
from xlm.config.train import check_encoding

VECTORS, SCORES, READING = "Vectors", "Scores", "Data"
LOSS_METRICS = ("loss", "perplexity", "bits_per_byte", "accuracy", "macro_f1", "name_accuracy")
TEXT_METRICS = ("bleu", "chrf", "rouge", "answer_f1", "exact_match", "parses", "token_f1")
METRICS = (*LOSS_METRICS, *TEXT_METRICS, "retrieval", "gain")


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(Options):
    # fmt: off
    layer: int = option(-1, VECTORS, "0 is the embeddings, and -1 the last layer")
    center: bool = option(
        False, VECTORS, "subtract from each vector the mean of the input's vectors in its language")
    lang: str | None = option(
        None, VECTORS, "language of all the input (default: guessed for each text, among the "
        "model's languages)", "LANG")
    batch_size: int = option(
        64, VECTORS, "texts read together; the vectors do not depend on it", least=1)
    adapter: str | None = adapter_option(VECTORS)
    # fmt: on


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Options):
    # fmt: off
    metrics: tuple[str, ...] = option(
        (), SCORES, f"any of {', '.join(METRICS)} (default: all that the model and the data "
        "allow; of what it writes from records, its template's)", "METRIC", choices=METRICS)
    center: bool = option(
        True, SCORES, "for retrieval, subtract each language's mean vector first")
    to: str | None = option(
        None, SCORES, "for bleu and chrf, translate only into this language", "LANG")
    beam: int | None = option(
        None, SCORES, f"for what the model writes; 1 is greedy (default: {DEFAULT_BEAM}, or a "
        "template's own)", least=1, most=1000)
    length_penalty: float = option(
        1.0, SCORES, "beam search ranks by log-probability / length^penalty", least=0)
    batch_size: int = option(
        32, SCORES, "sequences read together; the scores do not depend on it", least=1)
    adapter: str | None = adapter_option(SCORES)

    columns: tuple[str, ...] = option(
        (), READING, "columns of a table to read, by name or by number from 1; a label comes last",
        "COLUMN")
    encoding: str | None = option(
        None, READING, "encoding of files that are not UTF-8 or UTF-16 (default: detected)", "NAME")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)
