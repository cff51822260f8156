"""Synthetic tables: clauses from the sample's grammar, with a column for each constituent."""

import random

from xlm.sample.clauses import Clause, ClauseSampler

# The last two have nothing to do with the clause. They give the tables numeric columns.
_COLUMNS = ("who", "action", "thing", "place", "time", "tense", "year", "price")
_WIDTHS = range(3, 6)
_HEIGHTS = range(4, 10)
_YEARS = range(1950, 2020)
_HIGHEST_PRICE = 20


def sample_tables(count: int, seed: int) -> list[dict[str, object]]:
    sampler = ClauseSampler(seed)
    # Only `random()` is used, since Python promises that its sequence stays across versions.
    uniform = random.Random(seed).random
    tables: list[dict[str, object]] = []
    for _ in range(count):
        shuffled_columns = sorted(_COLUMNS, key=lambda _: uniform())
        header = shuffled_columns[: _pick(_WIDTHS, uniform())]
        clauses = [sampler.clause() for _ in range(_pick(_HEIGHTS, uniform()))]
        rows = []
        for clause in clauses:
            rows.append([_cell(column, clause, uniform()) for column in header])
        first_clause = _constituents(clauses[0])
        context = f"Why did {first_clause['who']} {first_clause['action']}?"
        tables.append({"context": context, "header": header, "rows": rows})
    return tables


def _pick(choices: range, uniform: float) -> int:
    return choices[int(len(choices) * uniform)]


def _cell(column: str, clause: Clause, uniform: float) -> str:
    if column == "year":
        return str(_pick(_YEARS, uniform))
    if column == "price":
        return f"{_HIGHEST_PRICE * uniform:.2f}"
    return _constituents(clause).get(column, "")


def _constituents(clause: Clause) -> dict[str, str]:
    """Return the English word for each constituent that the clause has."""
    words = {"who": clause.subject.word, "action": clause.verb.english[0], "tense": clause.tense}
    if clause.subject.noun:
        words["who"] = clause.subject.noun.english[0]
    if clause.object and clause.object.noun:
        words["thing"] = clause.object.noun.english[0]
    if clause.place:
        words["place"] = clause.place[0]
    if clause.time:
        words["time"] = clause.time[0]
    return words
