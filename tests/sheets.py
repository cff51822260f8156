"""Tables for the tests."""

import random

from tests.records import jsonl
from xlm.sample.tables import sample_tables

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


def steady_or_varying(count, seed):
    """Any one row looks the same under both names: only comparing rows tells them apart."""
    rng, tables = random.Random(seed), []
    for number in range(count):
        words = rng.sample("abcdef", 3)
        name, cells = ("steady", words[:1] * 3) if number % 2 else ("varying", words)
        tables.append({"header": [name], "rows": [[cell] for cell in cells]})
    return tables
