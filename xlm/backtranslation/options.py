"""The flags of `--task backtranslation`."""

from collections.abc import Mapping
from typing import Any

from xlm.config import TrainOptions, flag
from xlm.config.fields import option
from xlm.errors import OptionError


class BackTranslationOptions(TrainOptions):
    masked_share: float = option(
        0.0,
        "share of the budget to begin with masked pretraining",
        group="Backtranslation task",
        least=0,
        below=1,
        fixed=True,
        default_help="{}; 0.03 with no pairs or model to start from",
    )
    word_list_share: float = option(
        0.0,
        "share of the budget to go on with word-by-word translations, by a word list that is "
        "induced from the texts",
        least=0,
        below=1,
        fixed=True,
        default_help="{}; 0.2 with no pairs or model to start from, or with a dictionary",
    )
    denoise_share: float = option(
        0.8,
        "share of the batches that denoise when back-translation begins; it falls to 0",
        least=0,
        most=1,
        fixed=True,
        default_help="{}; 0.2 with no pairs or model to start from",
    )
    restore_diacritics: bool = option(
        True,
        "if plain text lacks most of the accents or tone marks that the pairs have, train on "
        "it with theirs",
        fixed=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.masked_share + self.word_list_share >= 1:
            raise OptionError(
                "--masked-share and --word-list-share leave no time for back-translation."
            )

    @classmethod
    def refuse_unused(cls, flags: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """Refuse this task's flags in a run without it, unless they have their defaults."""
        for name in cls.__annotations__:  # only the fields that this class adds
            if name in flags and flags[name] != getattr(cls, name):
                raise OptionError(
                    f"{flag(name)} is for --task backtranslation, not {values['task']}."
                )
