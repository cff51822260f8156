"""A made-up language: a text with each word backwards and in Cyrillic."""

import random
import re

from tests.support import write
from xlm.sample import sample_pairs

_LETTERS = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абвгдежзиклмнопрстуфхцчшщэ")


def enciphered(text):
    return re.sub("[a-z]+", lambda word: word[0][::-1].translate(_LETTERS), text.lower())


def english(count, seed):
    return [en.lower() for en, _ in sample_pairs(("en", "de"), count, seed)]


def babble(count, seed):
    """Lines of a Markov chain. In the sample's grammar, no text could tell two nouns apart."""
    grammar, rng = random.Random(0), random.Random(seed)
    words = ["".join(grammar.sample("abcdefghiklmnoprstu", 4)) for _ in range(40)]
    following = {word: grammar.sample(words, 4) for word in words}

    def line():
        said = rng.choices(words[:4], [8, 4, 2, 1])
        for _ in range(rng.randint(4, 8)):
            said += rng.choices(following[said[-1]], [8, 4, 2, 1])
        return " ".join(said)

    return [line() for _ in range(count)]


def lines(path, texts):
    return write(path, "".join(f"{text}\n" for text in texts))


def plain_texts(count, language=english):
    """Two texts of which no line has its translation in the other."""
    texts = list(dict.fromkeys(language(2 * count, seed=1)))
    own, other = texts[::2], map(enciphered, texts[1::2])
    return [f"en={lines('a.txt', own)}", f"xx={lines('b.txt', other)}"]


def pairs_of(path, texts):
    return "en,xx=" + lines(path, (f"{text}\t{enciphered(text)}" for text in texts))
