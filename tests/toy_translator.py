"""A translator whose network is barely trained, and whose lexicon translates a toy language."""

import xlm
from tests.lexicon.test_counting import ANIMALS, VERBS, spanish
from tests.support import SPECK, write

NUMBERS = ["2", "20", "30", "45", "60"]
NAMES = ["Tom", "Mary"]


def toy_pairs():
    pairs = spanish()
    for index, (verb, verbo) in enumerate(list(VERBS.items()) * 5):
        animal, spanish_animal = list(ANIMALS.items())[index % 5]
        name = NAMES[index // 4 % 2]
        number = NUMBERS[index // 4]
        pairs.append((f"{name} {verb}.", f"{name} {verbo}."))
        pairs.append((f"The {animal} sees {name}.", f"El {spanish_animal} ve {name}."))
        pairs.append(
            (f"The {animal} {verb} {number} fish.", f"El {spanish_animal} {verbo} {number} pez.")
        )
        pairs.append((f"{name} sees the {animal}.", f"{name} ve el {spanish_animal}."))
        pairs.append((f"The {animal}, it's big!", f"El {spanish_animal}, es grande!"))
    return pairs


def partly_unknown_pairs():
    """Validation pairs on which a confidence can be fitted."""
    animals = {"mole": "topo", "hare": "liebre", "seal": "foca", "owl": "búho", "bee": "abeja"}
    unknown = [(f"The {animal} swims.", f"La {animals[animal]} nada.") for animal in animals]
    # With as many known ones, the doubtful fifth ends midway between the two kinds.
    return toy_pairs()[:152:8] + unknown


def table(path, pairs):
    return "en,es=" + write(path, "".join(f"{en}\t{es}\n" for en, es in pairs))


def train_toy(folder, pairs=None, valid=None, **options):
    valid = valid or [("The green horse.", "El caballo verde."), ("The moth.", "El polilla.")]
    data = {
        "train": table(folder / "a.tsv", pairs or toy_pairs()),
        "valid": table(folder / "b.tsv", valid),
    }
    defaults = SPECK | {"task": "translation", "max_update": 30, "savedir": folder / "run"}
    return xlm.train(**defaults | data | options)
