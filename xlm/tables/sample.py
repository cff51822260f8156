"""Synthetic tables: clauses from the sample's grammar, with a column for each constituent."""

import random
from collections.abc import Callable

from xlm.sample.clauses import Clause, ClauseSampler
from xlm.sample.lexicon import Noun

_COLUMNS: dict[str, Callable[[Clause, float], str]] = {
    "who": lambda clause, _: _word(clause.subject.noun) or clause.subject.word,
    "action": lambda clause, _: clause.verb.english[0],
    "thing": lambda clause, _: _word(clause.object.noun) if clause.object else "",
    "place": lambda clause, _: clause.place[0] if clause.place else "",
    "time": lambda clause, _: clause.time[0] if clause.time else "",
    "tense": lambda clause, _: clause.tense,
    "year": lambda _, uniform: str(1950 + int(70 * uniform)),
    "price": lambda _, uniform: f"{20 * uniform:.2f}",
}


def _word(noun: Noun | None) -> str:
    return noun.english[0] if noun else ""


def sample_tables(count: int, seed: int) -> list[dict[str, object]]:
    sampler, uniform = ClauseSampler(seed), random.Random(seed).random
    tables: list[dict[str, object]] = []
    for _ in range(count):
        header = sorted(_COLUMNS, key=lambda _: uniform())[: 3 + int(3 * uniform())]
        clauses = [sampler.clause() for _ in range(4 + int(6 * uniform()))]
        rows = [[_COLUMNS[name](clause, uniform()) for name in header] for clause in clauses]
        who, action = (_COLUMNS[name](clauses[0], 0) for name in ("who", "action"))
        tables.append({"context": f"Why did {who} {action}?", "header": header, "rows": rows})
    return tables
