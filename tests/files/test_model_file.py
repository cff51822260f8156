"""`xlm export --as model`."""

import shutil
import zlib
from pathlib import Path

import pytest

import xlm
from tests.support import ROOT, SPECK, state_of
from tests.toy_translator import toy_pairs, train_toy

PRIVATE = ["ana@mail.example.org", "https://example.org/secret", "0171234567"]


def test_it_is_small_and_private_and_translates_alike(tmp_path, cli):
    pairs = toy_pairs() + [(f"Tom sees {text}.", f"Tom ve {text}.") for text in PRIVATE]
    folder = tmp_path / "my_folder"
    model = train_toy(folder, pairs, pairs[:160:10], embed_dim=64, directions=["en-es"])
    texts = ["The red dog sees Tom. The bear swims.", f"Mary sees {PRIVATE[0]}."]
    translations = model.translate(texts)

    assert cli("export", folder / "run", "model.pt", "--as", "model")[0] == 0
    assert Path("model.pt").stat().st_size < 0.6 * model.path.stat().st_size
    assert cli("export", folder / "run", "model.pt", "--as", "model")[0] == 2
    assert cli("export", folder / "run", model.path, "--as", "model", "--overwrite")[0] == 2
    assert state_of("model.pt")["calibration"] == state_of(model.path)["calibration"]
    before = zlib.decompress(state_of(model.path)["lexicons"]["en-es"].numpy()).decode()
    shutil.rmtree(folder)

    assert xlm.load("model.pt").translate(texts) == translations
    assert b"my_folder" not in Path("model.pt").read_bytes()
    after = zlib.decompress(state_of("model.pt")["lexicons"]["en-es"].numpy()).decode()
    assert all(text in before and text not in after for text in PRIVATE)


def test_it_starts_a_new_run_but_resumes_none(toy):
    toy.export("model.pt", as_="model")
    with pytest.raises(xlm.CheckpointError, match="start a new run with --init"):
        xlm.train(re_training="model.pt", max_update=40)
    model = train_toy(Path("more"), init="model.pt", max_update=1, vocab_size=None)
    assert model.translate("horse", to="es") == "caballo"


@pytest.mark.parametrize("task", ["causal", "classify", "tag"])
def test_other_kinds_of_model(task):
    model = xlm.train(**SPECK, task=task, max_update=2)
    model.export("model.pt", as_="model")
    assert xlm.load("model.pt").generate("A dog.", seed=1) == model.generate("A dog.", seed=1)


def test_a_released_checkpoint_with_an_adapter(corpus):
    adapted = xlm.train(
        init=ROOT / "tests/format1/checkpoint.pt",
        task="causal",
        train=corpus,
        adapter="a:2",
        max_update=2,
        savedir="my_folder/run",
    )
    twice = xlm.train(init=adapted.path, adapter="b:2", train=corpus, max_update=2, savedir="other")
    twice.export("model.pt", as_="model")
    assert b"my_folder" not in Path("model.pt").read_bytes()
    for adapter in ("a", "b"):
        assert xlm.load("model.pt").score("A dog.", adapter=adapter) == twice.score(
            "A dog.", adapter=adapter
        )
