"""The flags of `xlm mine`."""

from xlm.config.fields import Options, option
from xlm.config.inference import ADAPTER_HELP


class MineOptions(Options):
    threshold: float = option(
        1.13,
        "the least margin of a pair; higher is more precise, and 0 keeps every candidate",
        group="Mining",
        least=0,
    )
    neighbours: int = option(
        4, "nearest neighbours that a pair's similarity is measured against", "K", least=1, most=100
    )
    layer: int | None = option(
        None,
        "layer to average: 0 is the embeddings, and -1 the last (default: the last of a "
        "model that learnt from pairs, else two thirds up)",
    )
    batch_size: int = option(64, "lines read together; the pairs do not depend on it", least=1)
    adapter: str | None = option(None, ADAPTER_HELP, "NAME|FILE")
