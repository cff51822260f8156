"""Which files are fetched from the hub, and what a user is told when that fails."""

import errno
import fnmatch
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file

import xlm
from tests.huggingface.published import TEXT, edit_json, open_folder
from tests.support import write


class FakeHub:
    """Stands in for snapshot_download. It serves the folder `remote` under every model id."""

    def __init__(self):
        self.models = set()
        self.downloaded = set()
        self.errors = {}  # by the file whose transfer raises it

    def snapshot_download(self, model, revision, allow_patterns):
        self.models.add(model)
        snapshot = Path("snapshots/0123abc")
        assert revision in (None, snapshot.name)
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in Path("remote").iterdir():
            if any(fnmatch.fnmatchcase(path.name, pattern) for pattern in allow_patterns):
                if path.name in self.errors:
                    raise self.errors[path.name]
                shutil.copy(path, snapshot)
                self.downloaded.add(path.name)
        return str(snapshot)


@pytest.fixture
def hub(published, monkeypatch):
    """A hub with a BERT that has its weights and its vocabulary in two formats, and some code."""
    shutil.copytree(published("bert"), "remote")
    torch.save(load_file("remote/model.safetensors"), "remote/pytorch_model.bin")
    write("remote/vocab.txt", "\n".join(xlm.load("remote").tokenizer.tokens) + "\n")
    write("remote/modeling_bert.py", "")
    fake = FakeHub()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.snapshot_download)
    return fake


SMALL_FILES = {"config.json", "tokenizer.json", "tokenizer_config.json"}


def test_one_format_of_each_file_is_downloaded_and_no_code(hub):
    assert xlm.load("owner/model").score(TEXT[0]) == xlm.load("remote").score(TEXT[0])
    assert hub.downloaded == SMALL_FILES | {"model.safetensors"}


def test_the_older_formats_are_downloaded_if_there_are_no_others(hub):
    Path("remote/model.safetensors").unlink()
    Path("remote/tokenizer.json").unlink()
    edit_json("remote/tokenizer_config.json", tokenizer_class="BertTokenizer")
    assert xlm.load("owner/model").score(TEXT[0]) == xlm.load("remote").score(TEXT[0])
    assert {"pytorch_model.bin", "vocab.txt"} <= hub.downloaded


def test_the_shards_that_an_index_lists_are_downloaded(hub, published):
    Path("remote/model.safetensors").unlink()
    hf_model, _ = open_folder(published("bert"))
    hf_model.save_pretrained("remote", max_shard_size="10KB")
    shards = {path.name for path in Path("remote").glob("*.safetensors")}

    assert xlm.load("owner/model").score(TEXT[0]) == xlm.load(published("bert")).score(TEXT[0])
    assert len(shards) > 1
    assert hub.downloaded == SMALL_FILES | shards | {"model.safetensors.index.json"}

    Path("remote", min(shards)).unlink()
    with pytest.raises(xlm.CheckpointError, match=f"{min(shards)} of remote: it is missing"):
        xlm.load("remote")


def test_a_vocabulary_needs_no_weights(hub, cli):
    _, output, _ = cli("vocab", "owner/model")
    assert output.startswith("Size")
    assert hub.downloaded == SMALL_FILES


def test_a_model_that_xlm_cannot_run_is_refused_before_its_weights_are_downloaded(hub):
    edit_json("remote/config.json", model_type="t5")
    with pytest.raises(xlm.CheckpointError, match="its model_type is t5"):
        xlm.load("owner/model")
    assert hub.downloaded == SMALL_FILES


def test_what_looks_like_a_mistyped_path_is_not_looked_up(hub):
    Path("runs").mkdir()
    for name in ("runs/typo", "./typo", "checkpoints", "typo.pt", "a/b/c"):
        with pytest.raises(xlm.CheckpointError, match="no such checkpoint"):
            xlm.load(name)
    assert not hub.models


def test_an_export_names_the_model_that_was_downloaded(hub):
    folder = xlm.load("owner/model").export("out")
    assert 'base_model: "owner/model"' in (folder / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("file", "error", "message"),
    [
        ("config.json", OSError("404 Not Found.\nMore"), r"does not give .* \(404 Not Found\)"),
        ("tokenizer_config.json", OSError("503"), r"its config and tokenizer \(503\)"),
        ("model.safetensors", LocalEntryNotFoundError("timed out"), "reached for its weights"),
        ("model.safetensors", OSError(errno.ENOSPC, "No space"), "No space. Set HF_HOME"),
    ],
    ids=["wrong name", "server error", "connection lost", "full disk"],
)
def test_a_failed_download_is_explained_and_not_taken_for_an_absent_file(hub, file, error, message):
    hub.errors[file] = error
    with pytest.raises(xlm.CheckpointError, match=message):
        xlm.load("owner/model")


def test_a_repository_without_a_config_is_no_model(hub):
    Path("remote/config.json").unlink()
    with pytest.raises(xlm.CheckpointError, match=r"has no config\.json"):
        xlm.load("owner/model")


def test_no_network_is_named(cli):
    status, _, error = cli("train", "--init", "nobody/nothing")
    assert status == 2
    assert "Hugging Face cannot be reached" in error
    assert not Path("checkpoints").exists()


def test_a_model_in_the_cache_loads_offline(published, monkeypatch):
    commit = "0" * 40
    cached = Path("cache/models--owner--model")
    shutil.copytree(published("bert"), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    write(cached / "refs/main", commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "cache")
    assert xlm.load("owner/model").score(TEXT[0]) == xlm.load(published("bert")).score(TEXT[0])

    (cached / "snapshots" / commit / "model.safetensors").unlink()
    with pytest.raises(xlm.CheckpointError, match="may not have been downloaded yet"):
        xlm.load("owner/model")
