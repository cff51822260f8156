"""Tables for the tests."""

import random

from tests.support import jsonl
from xlm.tables.sample import sample_tables

CITIES = {
    "header": ["city", "country", "people", "river"],
    "rows": [
        ["Oslo", "Norway", "717,710", "Akerselva"],
        ["Lyon", "France", "522,250", "Rhône"],
        ["Graz", "Austria", "", "Mur"],
        ["Porto", "Portugal", "231,800", "Douro"],
        ["Ghent", "Belgium", "265,086", "Scheldt"],
    ],
}


def sample(path, count=120, seed=0):
    return jsonl(str(path), sample_tables(count, seed))


def events(path, count, seed):
    """So easy to name that a tiny model's answers do not depend on a CPU's rounding."""
    rng = random.Random(seed)
    tables = []
    values = {"year": ["1960", "1964", "1968"], "tense": ["past", "future"], "price": ["3.50"]}
    for _ in range(count):
        header = rng.sample(list(values), rng.randint(1, 3))
        rows = []
        for _ in range(3):
            rows.append([rng.choice(values[name]) for name in header])
        context = rng.choice(["", "events - Why?"])
        tables.append({"context": context, "header": header, "rows": rows})
    return jsonl(str(path), tables)


def steady_or_varying(count, seed):
    """Any one row looks the same under both names: only comparing rows tells them apart."""
    rng = random.Random(seed)
    tables = []
    for number in range(count):
        words = rng.sample("abcdef", 3)
        if number % 2:
            tables.append({"header": ["steady"], "rows": [[words[0]]] * 3})
        else:
            tables.append({"header": ["varying"], "rows": [[word] for word in words]})
    return tables
