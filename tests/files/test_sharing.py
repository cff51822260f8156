"""What users share names no folders, and shows their text as text."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt

import xlm
from tests.records import RECORDS
from tests.support import ROOT, jsonl, snapshot, write
from xlm.config.sharing import without_folders

QUICK = {"device": "cpu", "threads": 1, "max_update": 1}


@pytest.fixture
def home(models):
    """A folder with a user's name, that holds everything that a run can be given."""
    folder = Path("alice").absolute()
    shutil.copytree(models["causal"].path.parent, folder / "base")
    shutil.copy(ROOT / "options/templates/qa.toml", folder / "questions.toml")
    jsonl(folder / "qa.jsonl", RECORDS["qa"])
    write(folder / "preset.toml", "batch_tokens = 256\n")
    return folder


def train_in(home, **flags):
    return xlm.train(
        **QUICK | flags,
        init=home / "base",
        template=str(home / "questions.toml"),
        train=home / "qa.jsonl",
        preset=str(home / "preset.toml"),
        cache_dir=home / "cache",
        savedir=home / "run",
    )


def test_an_adapter_names_no_folder_and_answers_alike(home):
    model = train_in(home, adapter="qa:8")
    model.export("qa.adapter", as_="adapter")
    assert b"alice" not in Path("qa.adapter").read_bytes()
    assert torch.load("qa.adapter", weights_only=True)["args"]["train"] == ["qa.jsonl"]
    (home / "questions.toml").unlink()
    record = RECORDS["qa"][0]
    assert xlm.load(home / "base").score(record, adapter="qa.adapter") == model.score(record)


def test_an_export_and_a_report_name_no_folder(home, models, cli):
    train_in(home).export("shared")
    runs = [home / "run", models["masked"].path.parent]
    assert cli("report", *runs, "--output", "shared/report.html")[0] == 0
    for path, content in snapshot("shared").items():
        assert b"alice" not in content, path
    assert "qa.jsonl" in Path("shared/report.html").read_text("utf-8")


def test_an_export_drops_the_paths_in_an_imported_config(models):
    config_file = models["causal"].export("published") / "config.json"
    paths = {"_name_or_path": "alice/models/a", "extra": {"vocab": "/home/alice/vocab.txt"}}
    write(config_file, json.dumps(json.loads(config_file.read_text()) | paths))
    xlm.load("published").export("again")
    assert "alice" not in Path("again/config.json").read_text()


@pytest.mark.parametrize(
    ("name", "stored", "shared"),
    [
        ("train", ["en,de=/a/b,c/x.en,/a/x.de"], ["en,de=x.en,x.de"]),
        ("valid", [r"C:\Users\alice\dev.tsv", "/runs/lr=1/*.txt"], ["dev.tsv", "*.txt"]),
        ("init", "owner/model", "owner/model"),
        ("init", "alice/run", "run"),
        ("teacher", "/home/alice/big/checkpoint_best.pt", "checkpoint_best.pt"),
        ("savedir", str(Path.home()), "~"),
        ("template", ["a=/x/t.toml", "/y/t.toml", "qa"], ["a=t.toml", "t=2-t.toml", "qa"]),
        ("labels", ["/person/artist"], ["/person/artist"]),
    ],
)
def test_only_folders_are_taken_from_the_options(name, stored, shared):
    assert without_folders({name: stored}, hub_name="owner/model")[name] == shared


def test_tags_stay_text_in_the_model_card(train):
    kinds = ["a`<img>`", r"x\|y", "__z__", "[l](a.org)", "www.a.org"]
    sentence = "".join(f"word{i}\tB-{kind}\nand\tO\n" for i, kind in enumerate(kinds))
    sentences = [f"{sentence}n{number}\tO\n" for number in range(40)]
    path = write("a.conll", "\n".join(sentences))
    model = train(task="tag", train=f"en={path}", ngrams=False)
    card = (model.export("out") / "README.md").read_text("utf-8")

    marks = set()
    texts = []
    for block in MarkdownIt("commonmark").enable("table").parse(card.partition("\n---\n")[2]):
        marks.update(token.type for token in block.children or ())
        texts.append("".join(token.content for token in block.children or ()))
    assert marks <= {"text", "code_inline", "strong_open", "strong_close"}
    for kind in kinds:
        assert any(f"B-{kind}" in text for text in texts)
        assert any(text.endswith(f"/f1_{kind}") for text in texts)
    assert r"B-www\.a.org" in card  # GitHub and the hub would make it a link.
