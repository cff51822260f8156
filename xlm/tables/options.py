"""The flags of `--task table`."""

from collections.abc import Mapping
from typing import Any

from xlm.config import TrainOptions, flag
from xlm.config.fields import option
from xlm.errors import OptionError

_LONGEST_CELL = 20


class TableOptions(TrainOptions):
    # fmt: off
    table_rows: int = option(
        1, "rows of a table to read: 1 is a synthetic row, and more attend to each other", "K",
        group="Table task", least=1, most=1e9, fixed=True, inherited=True)
    table_layers: int = option(
        3, "blocks that attend across rows, with --table-rows above 1", least=1, fixed=True,
        inherited=True)
    table_cell_len: int | None = option(
        None, "tokens to read of a column's name and of a value (default: a tenth of --bptt-len, "
        f"up to {_LONGEST_CELL})", least=1, fixed=True, inherited=True)
    table_name_len: int | None = option(
        None, "masks that hide a column's name, and so the most tokens of a suggested one "
        "(default: enough for 95% of the names in --train)", least=1, fixed=True)
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.table_name_len or 0) > self.longest_cell:
            raise OptionError("--table-name-len is above --table-cell-len, at which names are cut.")

    @property
    def longest_cell(self) -> int:
        usual = max(1, min(self.bptt_len // 10, _LONGEST_CELL))
        return self.table_cell_len or max(usual, self.table_name_len or 0)

    @classmethod
    def refuse_unused(cls, flags: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        for name in flags:
            if name in cls.__annotations__ and flags[name] != getattr(cls, name):
                raise OptionError(f"{flag(name)} is for --task table.")
