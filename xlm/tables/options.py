"""The flags of `--task table`."""

from collections.abc import Mapping
from typing import Any

from xlm.config import TrainOptions, flag
from xlm.config.fields import option
from xlm.errors import OptionError

# By default a name or a value may take a tenth of a row, which leaves room for several columns.
_CELLS_IN_A_ROW = 10
# In tokens. The start of a long cell is enough to tell what its column holds.
_LONGEST_DEFAULT_CELL = 20


class TableOptions(TrainOptions):
    table_rows: int = option(
        1,
        "rows of a table to read: 1 is a synthetic row, and more attend to each other",
        "K",
        group="Table task",
        least=1,
        most=1e9,
        fixed=True,
        inherited=True,
    )
    table_layers: int = option(
        3,
        "blocks that attend across rows, with --table-rows above 1",
        least=1,
        fixed=True,
        inherited=True,
    )
    table_cell_len: int | None = option(
        None,
        "tokens to read at once of a column's name and of a value (default: a tenth of --bptt-len, "
        f"up to {_LONGEST_DEFAULT_CELL})",
        least=1,
        fixed=True,
        inherited=True,
    )
    table_name_len: int | None = option(
        None,
        "masks that hide a column's name, and so the most tokens of a suggested one "
        "(default: enough for 95% of the names in --train)",
        least=1,
        fixed=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.table_name_len and self.table_name_len > self.longest_cell:
            raise OptionError("--table-name-len is above --table-cell-len, at which names are cut.")

    @property
    def longest_cell(self) -> int:
        """--table-cell-len, or else its default, which has room for --table-name-len."""
        return self.table_cell_len or self._default_longest_cell

    @property
    def _default_longest_cell(self) -> int:
        default = min(self.bptt_len // _CELLS_IN_A_ROW, _LONGEST_DEFAULT_CELL)
        return max(default, self.table_name_len or 1)

    def implied_values(self) -> dict[str, Any]:
        implied = super().implied_values()
        if self.table_name_len:  # only a run on tables has that
            implied["table_cell_len"] = self._default_longest_cell
        return implied

    @classmethod
    def refuse_unused(cls, flags: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        for name, value in flags.items():
            is_table_flag = name in cls.__annotations__
            if is_table_flag and value != getattr(cls, name):
                raise OptionError(f"{flag(name)} is for --task table.")
