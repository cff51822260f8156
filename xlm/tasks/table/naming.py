"""Names for the columns of a caller's table that lack one."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from xlm.config import GenerateOptions
from xlm.data.sheets import Sheet, lacks_name
from xlm.errors import OptionError, XLMWarning
from xlm.inference.filling import Candidate
from xlm.inference.naming import rank_names
from xlm.tasks.batch import NO_TARGET, Output
from xlm.tasks.table.pooling import Pooled
from xlm.tasks.table.rows import room_in
from xlm.tasks.table.views import View, batches_of
from xlm.text.tokenizer import MASK, Tokenizer

if TYPE_CHECKING:
    from xlm.tasks.table.task import TableLM


@torch.inference_mode()
def name_columns(
    task: "TableLM", sheets: Iterable[Sheet], options: GenerateOptions
) -> list[Output]:
    """A wide table is read in windows of columns, so that any of them can be named."""
    if options.num_samples > 1:
        raise OptionError("names are ranked, not sampled. Use --candidates N instead.")
    room = room_in(task, task.options.bptt_len)
    headers: list[list[str]] = []
    windows: list[tuple[int, View]] = []
    for sheet in sheets:
        whole = View.of(task, sheet, list(map(lacks_name, sheet.header)), room)
        windows += [(len(headers), view) for view in whole.windows_on_hidden(room)]
        headers.append(sheet.header)
    if not all(any(map(lacks_name, header)) for header in headers):
        message = f"a table has no blank or {MASK} name, so none is suggested"
        warnings.warn(message, XLMWarning, stacklevel=1)

    rankings: list[dict[int, list[Candidate]]] = [{} for _ in headers]
    for places, batch in batches_of(task, [view for _, view in windows], room, options):
        masks = (batch.headers[..., -1:] != NO_TARGET).repeat(1, 1, batch.headers.size(2))
        masks[..., -1] = False  # the type's
        pooled = Pooled(task, task.across_rows, batch)
        states = pooled.headers(masks).unflatten(0, (-1, room.hidden_name))
        for (table, column), name in zip(masks[..., 0].nonzero().tolist(), states, strict=True):
            owner, view = windows[places[table]]
            if (place := view.start + column) not in rankings[owner]:
                logits = task.transformer.logits(name)
                rankings[owner][place] = rank_names(logits, task.tokenizer, options.candidates)
    return [
        _named(*each, task.tokenizer, options.candidates)
        for each in zip(headers, rankings, strict=True)
    ]


def _named(
    header: Sequence[str], rankings: Mapping[int, list[Candidate]], tokenizer: Tokenizer, count: int
) -> Output:
    """No name is suggested that the table has; if only such are left, a number sets it apart."""

    def plain(name: str) -> str:
        """As the model would write it, perhaps without accents."""
        return "".join(tokenizer.decode(tokenizer.encode(name)).casefold().split())

    names, taken, listed = list(header), set(map(plain, header)), []
    for place, ranking in sorted(rankings.items()):
        free = [each for each in ranking if plain(each.token) not in taken][:count]
        names[place] = free[0].token if free else f"{ranking[0].token} {place + 1}"
        taken.add(plain(names[place]))
        listed.append([dataclasses.asdict(each) for each in free])
    details = {"header": names, "columns": sorted(rankings), "candidates": listed}
    return Output("\t".join(names[place] for place in sorted(rankings)), details)
