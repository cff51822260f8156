"""A made-up language, xx: a text with each word backwards and in Cyrillic."""

import random
import re

from tests.support import write
from xlm.sample import sample_pairs

_LETTERS = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абвгдежзиклмнопрстуфхцчшщэ")
_CHOICE_WEIGHTS = [8, 4, 2, 1]  # unequal, so that no two words are used alike


def enciphered(text):
    return re.sub("[a-z]+", lambda word: word[0][::-1].translate(_LETTERS), text.lower())


def english(count, seed):
    return [en.lower() for en, _ in sample_pairs(("en", "de"), count, seed)]


def babble(count, seed):
    """Lines of a Markov chain. In the sample's grammar, no text could tell two nouns apart."""
    grammar = random.Random(0)  # the same for every seed
    words = ["".join(grammar.sample("abcdefghiklmnoprstu", 4)) for _ in range(40)]
    successors = {word: grammar.sample(words, 4) for word in words}

    rng = random.Random(seed)
    texts = []
    for _ in range(count):
        line = rng.choices(words[:4], _CHOICE_WEIGHTS)
        for _ in range(rng.randint(4, 8)):
            line += rng.choices(successors[line[-1]], _CHOICE_WEIGHTS)
        texts.append(" ".join(line))
    return texts


def lines(path, texts):
    return write(path, "".join(f"{text}\n" for text in texts))


def plain_texts(count, language=english):
    """Write a.txt and b.txt, of which no line has its translation in the other, for --train."""
    texts = list(dict.fromkeys(language(2 * count, seed=1)))
    plain = lines("a.txt", texts[0::2])
    secret = lines("b.txt", map(enciphered, texts[1::2]))
    return [f"en={plain}", f"xx={secret}"]


def pairs_of(path, texts):
    return "en,xx=" + lines(path, (f"{text}\t{enciphered(text)}" for text in texts))
