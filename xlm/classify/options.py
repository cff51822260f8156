"""The flags of `--task classify`."""

from xlm.config import TrainOptions
from xlm.config.fields import option
from xlm.errors import OptionError


class ClassifyOptions(TrainOptions):
    # fmt: off
    labels: tuple[str, ...] = option(
        (), "the labels, in order (default: those of --train, sorted)", "LABEL",
        group="Classify task", fixed=True, numbered=True)
    paired: bool | None = option(
        None, "whether the classifier reads two texts (default: as in --train)", fixed=True)
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.labels)) < len(self.labels):
            raise OptionError("--labels names a label twice.")
