"""A tiny run of every task, and the files that the runs and the commands read."""

import json
from pathlib import Path

import torch

import xlm
from tests.support import SPECK, jsonl, write
from xlm.sample import sample_labelled, sample_pairs, sample_tagged
from xlm.tables.sample import sample_tables

UPDATES = 6
_EVERY_RUN = {
    "max_update": UPDATES,
    "batch_tokens": 256,
    "precision": "float32",
    "dropout": 0,  # Each device draws other random numbers.
    "warmup": 0,
    "valid_share": 1,
    "show_samples": 0,
}
_NEW = SPECK | {"layers": 2} | _EVERY_RUN
_PAIRS = {"train": "en,de=pairs.tsv", "valid": "en,de=references.tsv"}
_PLAIN = {"train": ["en=plain.en", "de=plain.de"], "valid": "en,de=references.tsv"}
_LITTLE_DECODING = {"valid_pairs": 2, "calibrate": False, "best_metric": "valid/loss"}
_TRANSLATOR = _NEW | _PAIRS | {"task": "translation", "directions": "en-de"}
RUNS = {
    "causal": _NEW | _PAIRS | {"task": "causal", "show_samples": 1},
    "masked": _NEW | _PAIRS | {"task": "masked", "optimizer": "adamw", "lang_embed": True},
    "translation": _TRANSLATOR,
    "backtranslation": _NEW | _PLAIN | {"task": "backtranslation"} | _LITTLE_DECODING,
    "classify": _NEW | {"task": "classify", "train": "en=labelled.tsv"},
    "tag": _NEW | {"task": "tag", "train": "en=tagged.conll"},
    "prompted": _NEW | {"task": "prompted", "train": "records.jsonl", "template": "summary"},
    "table": _NEW | {"task": "table", "train": "en=tables.jsonl", "table_rows": 2},
    # Another architecture, and what starts from a trained model.
    "bert": _NEW | _PAIRS | {"task": "masked", "architecture": "bert"},
    "gpt2": _NEW | _PAIRS | {"task": "causal", "architecture": "gpt2"},
    "adapter": _EVERY_RUN | _PAIRS | {"init": "cpu/causal", "adapter": "de:2"},
    "student": _TRANSLATOR | {"teacher": "cpu/translation"} | _LITTLE_DECODING,
}
_STARTS = {"adapter": "causal", "student": "translation"}


def gpu_name():
    """Return the --device of this machine's GPU, be it real or simulated."""
    return "cuda" if torch.cuda.is_available() else "mps"


def write_files():
    pairs = sample_pairs(("en", "de"), 500, seed=7)
    # A young model writes up to a multiple of its source's length, so short ones are quicker.
    pairs = sorted(pairs[:200], key=lambda pair: len(pair[0])) + pairs[200:]
    references = pairs[:16]  # the fewest that calibration takes
    write("references.tsv", _lines(f"{en}\t{de}" for en, de in references))
    write("pairs.tsv", _lines(f"{en}\t{de}" for en, de in pairs[16:200]))
    write("plain.en", _lines(en for en, _ in pairs[200:350]))
    write("plain.de", _lines(de for _, de in pairs[350:]))
    jsonl("records.jsonl", [{"source": en, "target": de} for en, de in pairs[:100]])
    jsonl("tables.jsonl", sample_tables(40, seed=0))
    labelled = [f"{text}\t{label}" for text, label in sample_labelled("en", 100, seed=1)]
    write("labelled.tsv", _lines(["text\tlabel", *labelled]))
    sentences = [_lines(map(" ".join, words)) for words in sample_tagged(100, seed=1)]
    write("tagged.conll", _lines(sentences))

    few = references[:5]
    write("few.en", _lines(en for en, _ in few))
    write("few.de", _lines(de for _, de in few))
    write("few.tsv", _lines(f"{en}\t{de}" for en, de in few))
    write("masks.en", _lines(f"{en} <mask>" for en, _ in few))
    jsonl("few.jsonl", [{"source": en, "target": de} for en, de in few])
    table = {"context": "cities", "header": ["city", "<mask>"], "rows": [["Oslo", "1960"]]}
    write("table.jsonl", json.dumps(table) + "\n")


def _lines(texts):
    return "".join(f"{text}\n" for text in texts)


def train_start_of(name):
    """Train the model that a run starts from or learns from, if it has one."""
    if name in _STARTS:
        train_on_cpu(_STARTS[name])


def train_on_cpu(name):
    """Return the folder of a run on the CPU, which is trained only once."""
    folder = Path("cpu") / name
    if not folder.exists():
        train_start_of(name)
        xlm.train(**RUNS[name] | {"device": "cpu"}, savedir=folder)
    return folder
