"""A tiny task for each shipped template: the target follows from one word of the record."""

import json

SOUNDS = {"dog": "barks", "cat": "purrs", "cow": "moos", "hen": "clucks"}
_PLACES = ["here", "there", "outside", "at home", "nearby", "far away"]


def _records_about(animal, place):
    """Return one record for each template."""
    sound = SOUNDS[animal]
    story = f"A {animal} is {place}."
    entity = place.title().replace(" ", "_")
    query = {
        "question": f"Is a {animal} {place}?",
        "entities": [entity],
        "sparql": f"ASK {{ <http://dbpedia.org/resource/{entity}> dbo:{sound} ?x }}",
    }
    return {
        "dialogue": {"persona": [f"i am a {animal}"], "dialogue": [[f"hi {place}", sound]]},
        "qa": {"story": story, "history": [["who", "it"]], "question": "what", "answer": sound},
        "translation": {"source": f"{animal} {place}", "target": sound},
        "summary": {"source": story, "references": [sound]},
        "data-to-text": {"mr": f"kind[{animal}], area[{place}]", "references": [sound, sound]},
        "sparql": query,
        "sparql-knowledge": query,
        "sparql-masked": query,
    }


def _records_by_template():
    records = {}
    for place in _PLACES:
        for animal in SOUNDS:
            for template, record in _records_about(animal, place).items():
                records.setdefault(template, []).append(record)
    return records


RECORDS = _records_by_template()


def target_of(record):
    if "sparql" in record:
        return record["sparql"]
    (animal,) = [animal for animal in SOUNDS if animal in json.dumps(record)]
    return SOUNDS[animal]
