"""A tiny task for each shipped template: the target follows from one word of the record."""

import json

ANIMALS = {"dog": "barks", "cat": "purrs", "cow": "moos", "hen": "clucks"}
_PLACES = ["here", "there", "outside", "at home", "nearby", "far away"]


def _query(animal, place):
    entity = place.title().replace(" ", "_")
    query = f"ASK {{ <http://dbpedia.org/resource/{entity}> dbo:{ANIMALS[animal]} ?x }}"
    return {"question": f"Is a {animal} {place}?", "entities": [entity], "sparql": query}


_MAKERS = {
    "dialogue": lambda a, p: {"persona": [f"i am a {a}"], "dialogue": [[f"hi {p}", ANIMALS[a]]]},
    "qa": lambda a, p: {
        "story": f"A {a} is {p}.",
        "history": [["who", "it"]],
        "question": "what",
        "answer": ANIMALS[a],
    },
    "translation": lambda a, p: {"source": f"{a} {p}", "target": ANIMALS[a]},
    "summary": lambda a, p: {"source": f"A {a} is {p}.", "references": [ANIMALS[a]]},
    "data-to-text": lambda a, p: {"mr": f"kind[{a}], area[{p}]", "references": [ANIMALS[a]] * 2},
    **dict.fromkeys(["sparql", "sparql-knowledge", "sparql-masked"], _query),
}
RECORDS = {name: [make(a, p) for p in _PLACES for a in ANIMALS] for name, make in _MAKERS.items()}


def target_of(record):
    return record.get("sparql") or next(ANIMALS[a] for a in ANIMALS if a in json.dumps(record))
