"""The flags of `xlm align`."""

from xlm.config.fields import Options, option
from xlm.config.inference import ADAPTER_HELP


class AlignOptions(Options):
    """How to find links. `Model.align` takes these too."""

    method: str | None = option(
        None,
        "softmax is awesome-align's; hmm also favours the words' order (default: softmax for "
        "a model from Hugging Face, else hmm)",
        group="Alignment",
        choices=("softmax", "hmm"),
    )
    layer: int | None = option(
        None,
        "layer to compare: 0 is the embeddings, and -1 the last (default: two thirds up; for "
        "hmm, all up to there)",
    )
    batch_size: int = option(32, "sentences read together; the links do not depend on it", least=1)
    adapter: str | None = option(None, ADAPTER_HELP, "NAME|FILE")


class AlignCommandOptions(AlignOptions):
    """Adds what only the command takes."""

    gold: str | None = option(
        None,
        "score against these links: a line a pair (i-j is sure, and ipj or i?j possible), or "
        "a line a link (PAIR i j S or P)",
        "FILE",
        group="Scoring",
    )
    gold_base: int | None = option(
        None,
        "the number of a sentence's first word in --gold (default: as its links show)",
        "0|1",
        least=0,
        most=1,
    )
