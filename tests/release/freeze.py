"""Record what a release stores, for the tests beside this file.

Run it once, with the released code on the path and the names of the new runs, and commit what it
writes. A recorded run is never written again.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/freeze.py tests/format1/runs NAME...

The tests call the same functions on today's code and compare.
"""

import json
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import xlm

_WORDS = {"red": "rot", "big": "groß", "old": "alt"}, {"dog": "Hund", "cat": "Katze", "cow": "Kuh"}
_PAIRS = [(f"{a} {n}", f"{_WORDS[0][a]} {_WORDS[1][n]}") for a in _WORDS[0] for n in _WORDS[1]]
_TABLES = [
    {"context": en, "header": ["cat", "dog"], "rows": [en.split(), de.split(), ["12", "old"]]}
    for en, de in _PAIRS
]
_SHAPE = {"embed_dim": 8, "hidden_dim": 12, "layers": 1, "heads": 2, "bptt_len": 32}
_BUDGET = {"batch_size": 3, "max_update": 60, "save_epoch": 0, "show_samples": 0}
_NEW = _SHAPE | _BUDGET | {"tokenizer": "word"}
_STAGES = (
    'task = "masked"\ntrain = "en,de=pairs.tsv"\nmax-update = 10',
    'task = "translation"\nmax-update = 60',
    'task = "classify"\ntrain = "en=labels.tsv"\nmax-update = 10',
)
_SENTENCES = [(f"{a} sees {b}", f"{x} sieht {y}") for a, x in _PAIRS for b, y in _PAIRS]
FILES = {
    "sentences.tsv": "".join(f"{en}\t{de}\n" for en, de in _SENTENCES[1::2]),
    "references.tsv": "".join(f"{en}\t{de}\n" for en, de in _SENTENCES[::4]),
    "plain.de": "".join(f"{de}\n" for _, de in _SENTENCES[2::4]),
    "names.conll": "".join(
        "{} B-PET\n{} I-PET\n{} O\n{} O\n{} B-PREY\n\n".format(*en.split()) for en, _ in _SENTENCES
    ),
    "pairs.tsv": "".join(f"{en}\t{de}\n" for en, de in _PAIRS),
    "labels.tsv": "text\tlabel\n" + "".join(f"{en}\t{en[-3:]}\n" for en, _ in _PAIRS),
    "records.jsonl": "".join(json.dumps({"source": a, "target": b}) + "\n" for a, b in _PAIRS),
    "tables.jsonl": "".join(json.dumps(table) + "\n" for table in _TABLES),
    "template.toml": "".join(
        f'[[field]]\nname = "{name}"\nmarker = "<{name}>"\nlimit = 8\ntarget = {is_target}\n'
        for name, is_target in (("source", "false"), ("target", "true"))
    ),
    "recipe.toml": "".join(
        f"{name} = {json.dumps(value)}\n" for name, value in _NEW.items() if name != "max_update"
    )
    + "".join(f"[[stage]]\n{stage}\n" for stage in _STAGES),
}
_TEXT, _RECORDS = {"train": "en,de=pairs.tsv"}, {"train": "records.jsonl"}
_UNNAMED = {"context": "red dog", "header": ["cat", "<mask>"], "rows": [["red", "dog"]]}
# What `auto` chose for a translator, but for its size.
_TRANSLATOR = _NEW | {
    "valid": "en,de=references.tsv", "target_position": 512, "translate_share": 0.9,
    "reverse_share": 0.3, "best_metric": "valid/chrf", "calibrate": True, "valid_share": 0.1,
}  # fmt: skip
# Each run's flags, and a prompt for it. All are paused halfway, or finished and then extended.
RUNS = {
    "causal": (_NEW | _TEXT | {"task": "causal"}, "red"),
    "masked": (_NEW | _TEXT | {"task": "masked", "optimizer": "adamw"}, "big <mask>"),
    "translation": (_NEW | _TEXT | {"task": "translation"}, "red dog"),
    "classify": (_NEW | {"task": "classify", "train": "en=labels.tsv"}, "old cow"),
    "prompted": (_NEW | _RECORDS | {"template": "template.toml"}, "red dog"),
    "table": (
        _NEW | {"task": "table", "train": "en=tables.jsonl", "table_rows": 2, "table_layers": 1},
        _UNNAMED,
    ),
    "adapter": (
        _BUDGET | _RECORDS | {"init": "causal", "template": "template.toml", "adapter": "de:2"},
        "big cat",
    ),
    "recipe": ({"preset": "recipe.toml"}, "red dog"),
    "tag": (_NEW | {"task": "tag", "train": "en=names.conll"}, "red dog sees old cow"),
    "calibrated": (
        _TRANSLATOR | {"task": "translation", "train": "en,de=sentences.tsv", "max_update": 30},
        "red dog sees old cow",
    ),
    "backtranslation": (
        _TRANSLATOR
        | {"task": "translation+backtranslation", "finetune_share": 0.6, "synthetic_share": 0.5}
        | {"train": ["en,de=sentences.tsv", "de=plain.de"]},
        "big cat sees red cow",
    ),
}
PAUSE, END = 30, 60


def write_files():
    for name, text in FILES.items():
        Path(name).write_bytes(text.encode())


def answers(name, folder):
    """What the run's best model makes of its prompt and its data."""
    flags, prompt = RUNS[name]
    model = xlm.load(folder, device="cpu")
    with warnings.catch_warnings(action="ignore"):
        scores = model.evaluate(flags.get("train", _TEXT["train"]), metrics="loss")
        vector = model.embed("red dog")[:3].tolist()
        return scores | dict(enumerate(vector)) | {"output": model.generate(prompt, temperature=0)}


def ending(folder):
    """The size of each last weight, and the last validation's losses."""
    state = torch.load(Path(folder) / "checkpoint_last.pt", weights_only=True)
    sizes = {name: float(weight.abs().mean()) for name, weight in state["weights"].items()}
    losses = {name: x for name, x in state["progress"]["scores"].items() if name.endswith("/loss")}
    return sizes | losses | {"updates": state["iteration"]}


def data_of(name):
    """The flags that name a run's files."""
    return {key: value for key, value in RUNS[name][0].items() if key in ("train", "valid")}


def resume(name, folder):
    budget = {"max_update": END} if name == "calibrated" else {}
    xlm.train(re_training=folder, **data_of(name), **budget, device="cpu")


def paused_run(name):
    return f"{name}/stage-2" if name == "recipe" else name


def freeze(target, names):
    expected = json.loads((target / "expected.json").read_text())
    write_files()
    for name in names:
        xlm.train(**RUNS[name][0], savedir=name, stop_after=PAUSE, device="cpu", threads=1)
        ignored = shutil.ignore_patterns(".lock", "text.field", "vocab.txt")
        shutil.copytree(name, target / name, ignore=ignored)
        expected[name] = {"answers": answers(name, paused_run(name))}
        resumed = shutil.copytree(name, f"{name}, resumed")
        resume(name, resumed)
        expected[name]["ending"] = ending(resumed)
    rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (target / "expected.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["XLM_CACHE"] = "cache"
        freeze(destination, sys.argv[2:])
