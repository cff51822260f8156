"""What is made from a file is as private as that file, and no more so."""

import io
import os
import stat
from pathlib import Path

import pytest

import xlm
from tests.support import write
from xlm.data.cache import Cache

QUICK = {"max_update": 2, "cache_dir": "cache", "savedir": "run", "show_samples": 1}


@pytest.fixture(autouse=True)
def _umask_of_a_group():
    earlier = os.umask(0o002)
    yield
    os.umask(earlier)


@pytest.fixture
def text(pairs):
    return Path(write("data/a.txt", "".join(f"{en}\n" for en, _ in pairs)))


def modes_in(*folders):
    """Return the modes of the files there. Locks are empty, and must be open to every writer."""
    modes = set()
    for folder in folders:
        for path in Path(folder).rglob("*"):
            if path.is_file() and not path.name.endswith(".lock"):
                modes.add(stat.S_IMODE(path.stat().st_mode))
    return modes


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [(0o600, 0o755, 0o600), (0o644, 0o700, 0o600), (0o640, 0o755, 0o660), (0o644, 0o755, 0o664)],
)
def test_a_run_is_as_private_as_its_corpus(train, cli, text, file_mode, folder_mode, expected):
    text.chmod(file_mode)
    text.parent.chmod(folder_mode)
    model = train(**QUICK, train=f"en={text}", tensorboard=True)
    model.export("export")
    assert Path("run/samples.json").exists()
    assert modes_in("run", "cache", "export") == {expected}


def test_so_are_its_report_and_what_starts_from_it(train, cli, text):
    text.chmod(0o600)
    train(**QUICK, train=text)
    text.unlink()
    assert cli("report", "run", "--output", "page/report.html")[0] == 0
    tuned = xlm.train(init="run", adapter="a", savedir="tuned", max_update=1, device="cpu")
    tuned.export("adapter/a.adapter", as_="adapter")
    assert modes_in("page", "tuned", "adapter") == {0o600}


def test_piped_text_is_private(train, text, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.read_bytes())))
    train(**QUICK, train="en=-")
    assert modes_in("run", "cache") == {0o600}


def test_a_corpus_that_becomes_private_takes_its_run_along(train, text):
    train(**QUICK, train=text, stop_after=1, save_epoch=1)
    text.chmod(0o600)
    xlm.train(re_training="run", device="cpu")
    assert modes_in("run", *Path("cache").glob("tokens-*/")) == {0o600}


@pytest.mark.parametrize(
    "command",
    [
        "generate --checkpoint RUN --input a.en --max-new-tokens 1 --output out/a.txt",
        "score RUN --input a.en --output out/a.txt",
        "embed RUN --input a.en --output out/a.npy",
        "align RUN --data a.en a.de --output out/a.txt",
        "mine RUN --data en=a.en de=a.de --threshold 0 --output out/a.tsv",
        "clean a.en a.de --output out",
    ],
)
def test_an_output_is_as_private_as_its_input(models, pairs, cli, command):
    write("a.en", "".join(f"{en}\n" for en, _ in pairs[:6]))
    write("a.de", "".join(f"{de}\n" for _, de in pairs[:6]))
    Path("a.en").chmod(0o600)
    run = models["causal"].path
    status, _, message = cli(*[run if word == "RUN" else word for word in command.split()])
    assert status == 0, message
    assert modes_in("out") == {0o600}


def test_in_a_shared_cache_anothers_private_entry_is_left_alone(text, monkeypatch):
    text.chmod(0o600)
    Cache("cache", [text]).json("words", 1, lambda: "theirs")
    (theirs,) = Path("cache").glob("words-*/")
    # From here on, this is another user, who cannot look into that entry.
    write(theirs / "manifest.json", "")
    other_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_user)
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != theirs.name)
    assert Cache("cache").json("words", 1, lambda: "mine") == "mine"
    assert (theirs / "value.json").read_text() == '"theirs"'
