import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import xlm
from tests.huggingface.published import TEXT, open_folder
from tests.support import write
from xlm.inference.embedding import Embedder

ENGLISH = TEXT[:40:2]
GERMAN = TEXT[1:40:2]


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "xlm-roberta"])
def test_vectors_are_the_mean_hidden_states_of_transformers(published, name):
    ours, (theirs, tokenizer) = xlm.load(published(name)), open_folder(published(name))
    with torch.no_grad():
        inputs = tokenizer(TEXT[0], return_tensors="pt")
        layers = theirs(inputs.input_ids, output_hidden_states=True).hidden_states
    for layer, states in (*enumerate(layers), (-1, layers[-1])):
        found = ours.embed(TEXT[:5], layer=layer)[0]
        np.testing.assert_allclose(found, states[0].mean(0), atol=1e-5)


@pytest.mark.parametrize("task", ["causal", "masked", "translation"])
def test_a_vector_does_not_depend_on_its_batch(models, task):
    together = models[task].embed(["", *TEXT[:9]], batch_size=4)
    assert together.dtype == np.float32 and not together[0].any()
    np.testing.assert_allclose(together[1:], [models[task].embed(t) for t in TEXT[:9]], atol=1e-5)
    assert models[task].embed([]).shape == (0, 16)


def test_each_language_is_centred_on_its_own(models):
    model = models["translation"]
    mixed = model.embed([*ENGLISH, " ", *GERMAN], center=True)
    for part, texts in ((mixed[:20], ENGLISH), (mixed[21:], GERMAN)):
        plain = model.embed(texts)
        np.testing.assert_allclose(part, plain - plain.mean(0), atol=1e-5)
    assert not mixed[20].any() and model.embed([*ENGLISH, GERMAN[0]], center=True)[-1].any()
    with pytest.raises(xlm.DataError, match="centring one text"):
        model.embed(ENGLISH[0], center=True)


class Wide(Embedder):
    """An Embedder that is quick, and with many bytes a line."""

    def __init__(self):
        self.width = 512

    def __call__(self, texts):
        return np.ones((len(texts), self.width)), np.zeros(len(texts))

    def finish(self, vectors, kinds):
        return vectors


def test_the_command_streams_a_file_in_bounded_memory(models, cli, monkeypatch):
    model, lines = models["masked"], [*TEXT[:150], ""] * 15  # more than are read at once
    command = ["embed", model.path, "--layer", 1, "--center", "--output", "new/out.npy", "--input"]
    assert cli(*command, write("in.txt", "\r\n".join(lines) + "\r\n"))[0] == 0
    expected = model.embed(lines, layer=1, center=True)
    np.testing.assert_allclose(np.load("new/out.npy"), expected, atol=1e-5)

    monkeypatch.setattr("xlm.inference.embedding.Embedder", lambda *_: Wide())
    peaks = []
    for copies in (4, 20):
        path = write("long.txt", ("\n".join(lines) + "\n") * copies)
        tracemalloc.start()
        cli(*command, path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert np.load("new/out.npy").shape == (45_300, 512) and peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_all_of_a_text_beyond_an_imported_models_positions_counts(published, name):
    start = " ".join(TEXT)
    first, second = xlm.load(published(name)).embed([f"{start} {TEXT[0]}", f"{start} {TEXT[1]}"])
    assert not np.allclose(first, second, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layer", 3], "layers 0 (the embeddings) to 2"),
        (["--output", "in.txt"], "would replace"),
        (["--output", "out.txt"], "must end in .npy"),
        (["--input", "none.txt"], "none.txt"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(models, cli, flags, message):
    files = ["--input", write("in.txt", TEXT[0]), "--output", "out.npy"]
    status, _, error = cli("embed", models["masked"].path, *files, *flags)
    assert status == 2 and message in error and not Path("out.npy").exists()
