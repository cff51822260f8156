"""The validation split takes its share of the rows, however the sentences repeat."""

import random

import pytest

from tests.support import write
from xlm.config import options_class
from xlm.data.holdout import MOST_SHARE, SPARE_ROWS, HeldOut, choose_held_out, split_block
from xlm.data.reader import read_source
from xlm.training.data import find_data


def splits(*specs, task="translation"):
    """Each source's training rows and validation rows."""
    sources = find_data(options_class()(task=task, train=specs)).train
    texts, by_any_side = choose_held_out(sources)
    held = HeldOut(frozenset(texts), by_any_side)
    blocks = [[split_block(block, held) for block in read_source(each)] for each in sources]
    return [
        [[row for both in some for row in zip(*both[n].sides, strict=True)] for n in (0, 1)]
        for some in blocks
    ]


def table(name, rows):
    return write(name, "".join("\t".join(row) + "\n" for row in rows))


def test_a_hundred_questions_with_fifty_answers_each():
    rows = [
        (f"What is {q}?", f"It is {a} or so.", "ab"[a % 2]) for q in range(100) for a in range(50)
    ]
    ((train, valid),) = splits(
        table("a.tsv", [("question", "answer", "label"), *rows]), task="classify"
    )
    assert (len(train), len(valid)) == (4900, 100)
    assert not {question for question, _ in train} & {question for question, _ in valid}


@pytest.mark.parametrize("order", [1, -1], ids=["yes or no", "speakers"])
def test_a_side_of_few_values_takes_no_rows_with_it(order):
    rows = [(f"Is {n} even?", ("yes", "no")[n % 2])[::order] for n in range(1000)]
    ((train, valid),) = splits("a,b=" + table("a.tsv", rows))
    assert (len(train), len(valid)) == (980, 20)


def test_yes_or_no_needs_no_names_to_be_a_translators_target():
    ((train, _),) = splits(
        table("a.tsv", [(f"Is {n} odd?", ("no", "yes")[n % 2]) for n in range(99)])
    )
    assert {target for _, target in train} == {"yes", "no"}


@pytest.mark.parametrize("seed", range(25))
def test_the_share_is_bounded_in_every_source(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([300, 1500]) for _ in range(rng.randint(1, 4))]

    def column(language, size, may_be_few):
        values = rng.choice([size // 3, size, 10**9, *[2, 20] * may_be_few])
        common = rng.choice([0, 0, 0.3])
        numbers = (0 if rng.random() < common else rng.randrange(values) for _ in range(size))
        return [f"This is {language} number {n}." for n in numbers]

    specs = []
    for n, size in enumerate(sizes):
        first = rng.random() < 0.5
        rows = zip(column("en", size, first), column(f"x{n}", size, not first), strict=True)
        specs.append(f"en,x{n}=" + table(f"{n}.tsv", rows))
    for size, (train, valid) in zip(sizes, splits(*specs), strict=True):
        assert size - len(train) <= MOST_SHARE * size + SPARE_ROWS
        assert len(valid) >= 0.01 * size
        assert not {*train} & {*valid}
