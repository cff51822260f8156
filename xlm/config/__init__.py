"""Options: each is declared once, and gives a flag, a keyword, a TOML key and its help."""

from xlm.config.fields import flag
from xlm.config.inference import EmbedOptions, EvaluateOptions, GenerateOptions
from xlm.config.train import TrainOptions, options_class

__all__ = [
    "EmbedOptions",
    "EvaluateOptions",
    "GenerateOptions",
    "TrainOptions",
    "flag",
    "options_class",
]
