"""Suggesting names for the columns of a table that have none."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xlm.config import GenerateOptions
from xlm.decoding.filling import Candidate
from xlm.errors import OptionError, warn
from xlm.tables.encoder import TableEncoder
from xlm.tables.table import Table, lacks_name
from xlm.tables.view import TableView
from xlm.tasks.batch import Output
from xlm.text.tokenizer import MASK, Tokenizer

# The search runs no model, so a wide beam is cheap. It leaves a choice when names are taken.
_BEAM = 32


class _Hypothesis(NamedTuple):
    log_probability: float
    ids: list[int]


@torch.inference_mode()
def name_columns(
    encoder: TableEncoder, tables: Iterable[Table], options: GenerateOptions
) -> list[Output]:
    """Suggest names for unnamed columns. A wide table is read in windows, to reach them all."""
    options.refuse_ensemble("name columns")
    if options.num_samples > 1:
        raise OptionError("names are ranked, not sampled. Use --candidates N instead.")

    headers = []
    windows = []
    table_of_window = []
    part_of_window = []  # which window of a long context and of long cells it has
    for number, table in enumerate(tables):
        is_hidden = list(map(lacks_name, table.header))
        whole = TableView.of_snapshot(table, is_hidden, encoder.layout)
        views = []
        for view in whole.by_context(encoder.token_budget):
            views += view.by_cells(encoder.token_budget)
        for part, view in enumerate(views):
            for window in view.windows_on_hidden(encoder.token_budget):
                windows.append(window)
                table_of_window.append(number)
                part_of_window.append(part)
        headers.append(table.header)
    if len(set(table_of_window)) < len(headers):
        warn(f"a table has no blank or {MASK} name, so none is suggested")

    # By table and column, and then by that part.
    states_by_name: dict[tuple[int, int], dict[int, Tensor]] = {}
    for window_index, column, states in _mask_states(encoder, windows, options):
        by_part = states_by_name.setdefault((table_of_window[window_index], column), {})
        # Windows on the columns overlap, and a column is named by the first that has it.
        by_part.setdefault(part_of_window[window_index], states)

    # For each table, the candidates by column.
    rankings: list[dict[int, list[Candidate]]] = [{} for _ in headers]
    for (number, column), by_part in states_by_name.items():
        logits = encoder.transformer.logits(torch.stack(list(by_part.values())).mean(0))
        rankings[number][column] = rank_names(logits, encoder.tokenizer, options.candidates)

    outputs = []
    for header, table_rankings in zip(headers, rankings, strict=True):
        outputs.append(_choose_names(header, table_rankings, encoder.tokenizer, options.candidates))
    return outputs


def _mask_states(
    encoder: TableEncoder, windows: Sequence[TableView], options: GenerateOptions
) -> Iterator[tuple[int, int, Tensor]]:
    """For each hidden name, yield its window's index, its column, and the states [masks, dim]."""
    for indices, batch in encoder.view_batches(windows, encoder.token_budget, options):
        is_name_mask = torch.zeros_like(batch.header_targets, dtype=torch.bool)
        is_name_mask[..., :-1] = batch.is_hidden[..., None]  # The last mask is the type's.
        states = encoder.pool(batch).headers(is_name_mask)
        states_by_name = states.unflatten(0, (-1, encoder.layout.name_masks))
        hidden_columns = batch.is_hidden.nonzero().tolist()
        for (place, column), name_states in zip(hidden_columns, states_by_name, strict=True):
            window_index = indices[place]
            yield window_index, windows[window_index].start + column, name_states


def rank_names(logits: Tensor, tokenizer: Tokenizer, count: int) -> list[Candidate]:
    """Return the likeliest names, given the `logits` [masks, vocabulary] of one hidden name."""
    probabilities: dict[str, float] = {}
    for log_probability, ids in _beam_search(logits, tokenizer, max(_BEAM, count)):
        # Byte tokens can spell half a character, or a control character.
        name = " ".join(tokenizer.decode(ids).replace("\ufffd", "").split())
        has_control_character = any(character < " " for character in name)
        if name and not has_control_character:
            probabilities.setdefault(name, math.exp(log_probability))
    return [Candidate(name, probability) for name, probability in probabilities.items()]


def _beam_search(logits: Tensor, tokenizer: Tokenizer, width: int) -> list[_Hypothesis]:
    """Return hypotheses, the best first. One ends at <eos>, or at the last mask."""
    scores = logits.float().log_softmax(1).cpu()
    vocab_size = scores.size(1)
    eos_scores = scores[:, tokenizer.eos_id].tolist()
    # A model may have no logits for the special tokens that were added to its vocabulary.
    control_ids = [token for token in tokenizer.controls.values() if token < vocab_size]
    scores[:, control_ids] = -math.inf
    best_scores, best_ids = scores.topk(min(width, vocab_size))

    finished = []
    beam = [_Hypothesis(0.0, [])]
    for mask, eos_score in enumerate(eos_scores):
        next_tokens = list(zip(best_scores[mask].tolist(), best_ids[mask].tolist(), strict=True))
        extended = []
        for score, ids in beam:
            finished.append(_Hypothesis(score + eos_score, ids))
            for token_score, token in next_tokens:
                if token_score > -math.inf:
                    extended.append(_Hypothesis(score + token_score, [*ids, token]))
        beam = sorted(extended, reverse=True)[:width]
    return sorted(finished + beam, reverse=True)


def _choose_names(
    header: Sequence[str], rankings: Mapping[int, list[Candidate]], tokenizer: Tokenizer, count: int
) -> Output:
    """Give each column its best name that the table does not have yet, from left to right."""

    def normalized(name: str) -> str:
        # A round trip through the tokenizer drops what it cannot write, such as accents.
        return "".join(tokenizer.decode(tokenizer.encode(name)).casefold().split())

    new_header = list(header)
    taken_names = set(map(normalized, header))
    columns = sorted(rankings)
    candidates = []
    for column in columns:
        ranking = rankings[column]
        free = [name for name in ranking if normalized(name.token) not in taken_names]
        if free:
            new_header[column] = free[0].token
        else:
            new_header[column] = f"{ranking[0].token} {column + 1}"
        taken_names.add(normalized(new_header[column]))
        candidates.append(list(map(dataclasses.asdict, free[:count])))

    text = "\t".join(new_header[column] for column in columns)
    return Output(text, {"header": new_header, "columns": columns, "candidates": candidates})
