"""Runs of the release on files that it read by a guess, right or wrong. To record them:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/readings.py tests/format1/readings
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import xlm

_ROWS = [
    (f"the {a} {n} sleeps.", f"der {n} {a} schläft.") for a in "abcdefghij" for n in "klmnopqrst"
]


def _lines(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


# Each run's --train and its files.
READINGS = {
    "first columns": ("en,de=a.tsv", {"a.tsv": _lines((*row, f"see {row[0]}") for row in _ROWS)}),
    "unknown suffix": ("a.*", {"a.es": _lines(zip(r[0] for r in _ROWS)), "a.tar": "ne ku.\n" * 2}),
    "repeats": ("en,de=a.tsv", {"a.tsv": _lines((en, de[:5]) for en, de in _ROWS)}),
    "ids": (
        "a.de-en.*",
        {
            f"a.de-en.{name}": _lines(zip(row[n] for row in _ROWS))
            for n, name in enumerate(("en", "de"))
        }
        | {"a.de-en.ids": "".join(f"d{n}\n" for n in range(100))},
    ),
    "swapped": ("de,en=a.tsv", {"a.tsv": _lines([("eng_Latn", "deu_Latn"), *_ROWS])}),
    "held too much": (
        "en,de=a.tsv",
        {"a.tsv": _lines((en, ("ja", "nein", "doch")[n % 3]) for n, (en, _) in enumerate(_ROWS))},
    ),
}
FLAGS = {"embed_dim": 4, "hidden_dim": 4, "layers": 1, "heads": 1, "bptt_len": 16, "batch_size": 4}
FLAGS |= {"tokenizer": "word", "optimizer": "sgd", "max_update": 8, "device": "cpu"}


def write_files(name):
    data, files = READINGS[name]
    for path, text in files.items():
        Path(path).write_bytes(text.encode())
    return data


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir()
    for name in READINGS:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            xlm.train(**FLAGS, train=write_files(name), stop_after=3, savedir="run")
            shutil.copy("run/checkpoint_last.pt", target / f"{name.replace(' ', '-')}.pt")
