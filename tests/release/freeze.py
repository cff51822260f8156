"""Record what a release offers and stores, for the tests beside this file.

Run it once, with the released code on the path, and commit the folder that it writes:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/freeze.py tests/format1/runs

The tests call the same functions on today's code and compare.
"""

import argparse
import dataclasses
import inspect
import json
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import xlm
from xlm.cli import build_parser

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
FILES = {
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
# Each run's flags, and a prompt for it. All are paused halfway.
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
}
PAUSE = 30


def interface():
    """Every command's flags, and every public name with its members and their parameters."""
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    found = {}
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
                found[f"xlm {command} {name}"] = [action.nargs, action.required]
    for name in xlm.__all__:
        public = getattr(xlm, name)
        found[name] = _parameters(public)
        if inspect.isclass(public):
            ours = [base for base in public.__mro__ if base.__module__.startswith("xlm.")]
            members = {member for base in ours for member in vars(base) if member[0] != "_"}
            found |= {f"{name}.{m}": _parameters(getattr(public, m)) for m in sorted(members)}
    options = xlm.CausalLM(xlm.Tokenizer.learn(["a"], kind="char"), **_SHAPE).options
    for field in dataclasses.fields(options):
        found[f"options.{field.name}"] = [repr(field.default)]
    return found


def _parameters(function):
    """In order, each with its kind and its default."""
    if not callable(function) or (inspect.isclass(function) and issubclass(function, Exception)):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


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


def paused_run(name):
    return f"{name}/stage-2" if name == "recipe" else name


def freeze(target):
    expected = {}
    write_files()
    for name, (flags, _) in RUNS.items():
        xlm.train(**flags, savedir=name, stop_after=PAUSE, device="cpu", threads=1)
        ignored = shutil.ignore_patterns(".lock", "text.field", "vocab.txt")
        shutil.copytree(name, target / name, ignore=ignored)
        expected[name] = {"answers": answers(name, paused_run(name))}
        shutil.copytree(name, resumed := f"{name}, resumed")
        xlm.train(re_training=resumed, device="cpu")
        expected[name]["ending"] = ending(resumed)
    for name, content in {"expected": expected, "interface": interface()}.items():
        rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (target / f"{name}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
    (target / "made_in.txt").write_text(str(Path.cwd()))


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["XLM_CACHE"] = "cache"
        freeze(destination)
