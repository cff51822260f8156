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
    logit_adjustment: float = option(
        0.5,
        "favour rare labels, by this power of their share of the rows: 0 keeps the shares of "
        "--train, and 1 takes all labels for equally common",
        "POWER",
        least=0,
        most=1,
        fixed=True,
    )
    translate_train: float = option(
        0.3,
        "share of the training rows to translate word for word into the model's other languages, "
        "if it has lexicons for that",
        "SHARE",
        least=0,
        most=1,
        fixed=True,
    )
