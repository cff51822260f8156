import functools
import os
import signal

import huggingface_hub.constants
import pytest
import torch

import xlm
from tests.support import SPECK, TASKS, randomised, write
from tests.toy_translator import train_toy
from xlm.checkpoint import Checkpoint
from xlm.cli import main
from xlm.nn import kernels
from xlm.sample import sample_pairs


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    os.environ["XLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each subprocess compiles xlm anew
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _offline(request, monkeypatch):
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA card")


@pytest.fixture
def no_compiler(monkeypatch):
    """torch does all the work, as where the C kernels cannot be built."""
    monkeypatch.setattr(kernels, "library", lambda: None)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """From a name in tests.huggingface.published.MODELS to a folder."""
    from tests.huggingface.published import save

    return functools.cache(lambda name: save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def pairs():
    return sample_pairs(("en", "de"), 200, seed=7)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, pairs):
    path = tmp_path_factory.mktemp("corpus") / "pairs.tsv"
    return "en,de=" + write(path, "".join(f"{en}\t{de}\n" for en, de in pairs))


@pytest.fixture(scope="session")
def labelled(tmp_path_factory, pairs):
    rows = "".join(f"{en}\t{'long' if len(en) > 40 else 'short'}\n" for en, _ in pairs)
    return "en=" + write(tmp_path_factory.mktemp("labelled") / "a.tsv", "text\tlabel\n" + rows)


@pytest.fixture(scope="session")
def tokenizer(pairs):
    return xlm.Tokenizer.learn([text for pair in pairs for text in pair], size=400)


@pytest.fixture(scope="session")
def train(corpus):
    """xlm.train on a small corpus with a tiny model, for one epoch unless told otherwise."""

    def run(**options):
        defaults = SPECK | {"train": [corpus]}
        if not any(name.startswith("max_") for name in options):
            defaults["max_epoch"] = 1
        return xlm.train(**defaults | options)

    return run


@pytest.fixture(scope="session")
def models(tmp_path_factory, train):
    """A barely trained model for each task."""
    by_task = {}
    for task in TASKS:
        folder = tmp_path_factory.mktemp(task)
        by_task[task] = train(task=task, max_epoch=6, layers=2, savedir=folder)
    return by_task


@pytest.fixture(scope="session")
def encoder(tmp_path_factory, train):
    """A masked model whose layers are random enough to tell tokens and their contexts apart."""
    model = train(task="masked", layers=3, embed_dim=64, savedir=tmp_path_factory.mktemp("encoder"))
    state = torch.load(model.path, weights_only=True)
    state["weights"] = randomised(Checkpoint(model.path).network()).weights()
    for name, weight in state["weights"].items():
        if name.endswith(("output.weight", "down.weight")):
            weight *= 0.2
        elif name.endswith("embedding.weight"):
            weight *= 8
    path = model.path.with_name("random.pt")
    torch.save(state, path)
    return xlm.load(path)


@pytest.fixture
def cli(capsys):
    """Run a command in this process; return its status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return train_toy(tmp_path_factory.mktemp("toy"))
