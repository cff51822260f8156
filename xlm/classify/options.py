"""The flags of `--task classify`."""

from xlm.config import TrainOptions
from xlm.config.fields import option


class ClassifyOptions(TrainOptions):
    # It stays None only in an imported classifier, which takes both one text and two.
    paired: bool | None = option(
        None,
        "whether the classifier reads two texts (default: as in --train)",
        group="Classify task",
        fixed=True,
    )
