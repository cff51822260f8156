import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import xlm
from tests.huggingface.published import CAUSAL

TEXTS = ["The dog sleeps.", "A big cat sees the small dog."]


def bytes_in_blocks(model):
    return sum(weight.nbytes for weight in model.network().transformer.blocks.parameters())


def log_probabilities(model):
    outputs = model.dispatcher(beam=2, max_new_tokens=3)(TEXTS)
    return [output.details["log_probability"] for (output,) in outputs]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["ours", "gpt2", "qwen3", "modernbert", "bert"])
def test_16_bits_halve_the_blocks_and_give_nearly_the_same(models, published, family, precision):
    path = models["causal"].path if family == "ours" else published(family)
    exact, rounded = xlm.load(path), xlm.load(path, precision=precision)
    assert bytes_in_blocks(rounded) < 0.6 * bytes_in_blocks(exact)
    expected, found = exact.embed(TEXTS), rounded.embed(TEXTS)
    assert found.dtype == expected.dtype and not np.array_equal(found, expected)
    np.testing.assert_allclose(found, expected, atol=0.05 * abs(expected).max())
    if family in ("ours", *CAUSAL):
        assert log_probabilities(rounded) == pytest.approx(log_probabilities(exact), abs=0.2)


def test_exports_and_adapters_go_by_the_stored_weights(models, corpus):
    path = models["causal"].path
    adapted = xlm.train(init=path, train=corpus, adapter="style", max_update=3, device="cpu")
    file = str(adapted.export("style.adapter", as_="adapter"))
    rounded = xlm.load(path, precision="bfloat16")
    for _ in range(2):
        found = rounded.score(TEXTS[0], adapter=file).log_probability
        assert found == pytest.approx(adapted.score(TEXTS[0]).log_probability, rel=0.01)
    a, b = (
        load_file(model.export(name) / "model.safetensors")
        for name, model in {"a": models["causal"], "b": rounded}.items()
    )
    assert all(torch.equal(a[name], b[name]) for name in a)


def test_the_commands_take_it_and_auto_is_float32_on_a_cpu(models, corpus, cli):
    def scores(*flags):
        command = "evaluate", models["masked"].path, "--data", corpus, "--json", "--device", "cpu"
        status, output, _ = cli(*command, *flags)
        assert status == 0
        return output

    assert scores() == scores("--precision", "auto") != scores("--precision", "bfloat16")
    with pytest.raises(xlm.OptionError, match="--precision must be one of"):
        xlm.load(models["masked"].path, precision="half")
