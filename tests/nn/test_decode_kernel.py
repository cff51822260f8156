import platform
import shutil
import sys

import pytest
import torch

from tests.support import randomised
from xlm.data.cache import Cache
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Search, generate
from xlm.decoding.states import read_prompts
from xlm.nn import kernels
from xlm.nn.decode_kernel import KernelStep
from xlm.nn.decode_step import Inputs, PlainStep, TorchStep
from xlm.nn.kv_cache import KVCache
from xlm.nn.transformer import Transformer, TransformerConfig

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("gcc"),
    reason="the kernel needs gcc and Linux on x86",
)

# The kernel has only float32, and sums in another order than torch does.
ROUNDING = {"atol": 5e-5, "rtol": 1e-4}


def model(vocab=50, dim=16, gated=24, heads=2, **more):
    return randomised(Transformer(TransformerConfig(vocab, dim, gated, 2, heads, **more))).eval()


def prefilled(transformer, rows=2, width=1, window=None):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(1, 10, (rows,), generator=generator)
    cache = KVCache(lengths, 4, width, window)
    size = rows, int(lengths.max())
    transformer(
        torch.randint(transformer.config.vocab_size, size, generator=generator), cache=cache
    )
    return cache, lengths[:, None]


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.fixture
def unloaded():
    kernels.library.cache_clear()
    yield
    kernels.library.cache_clear()


@torch.no_grad()
@pytest.mark.parametrize(
    ("shape", "rows", "width", "window", "count"),
    [
        ({"vocab": 5}, 1, 1, None, 1),
        ({"vocab": 67, "tied_embed": False}, 2, 1, 3, 2),
        ({"vocab": 33, "dim": 72, "gated": 8, "heads": 3}, 1, 5, None, 3),
        ({"vocab": 35, "dim": 24, "gated": 40, "heads": 3}, 7, 2, None, 5),
        ({"dim": 32, "gated": 88, "heads": 1, "segments": 2}, 25, 4, 6, 2),
    ],
)
def test_it_equals_the_plain_step_at_any_shape(shape, rows, width, window, count, threads):
    threads(count)
    transformer = model(**shape)
    (plain, at), (own, _) = (prefilled(transformer, rows, width, window) for _ in range(2))
    step = KernelStep(transformer, own)
    for n in range(4):
        tokens = torch.randint(transformer.config.vocab_size, (rows, width))
        added = torch.randint(-1, 5, (rows, 1, 2))
        hidden = transformer(tokens, positions=at + n, segments=at % 2, added=added, cache=plain)
        logits = step(Inputs(tokens, at + n, at % 2, added))
        torch.testing.assert_close(logits, transformer.logits(hidden), **ROUNDING)


@torch.no_grad()
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("lengths", "prefix"), [([1], [0]), ([7], [0]), ([9, 1, 5, 9], [4, 1, 0, 9])]
)
def test_its_prefill_equals_the_plain_pass(lengths, prefix, count, threads):
    threads(count)
    transformer, lengths, prefix = model(), torch.tensor(lengths), torch.tensor(prefix)
    tokens, positions = torch.randint(50, (2, len(lengths), max(lengths)))
    plain, own = KVCache(lengths, 2), KVCache(lengths, 2)
    hidden = transformer(tokens, prefix=prefix, positions=positions, cache=plain)
    logits = KernelStep(transformer, own).prefill(Inputs(tokens, positions), prefix, lengths)
    last = hidden[torch.arange(len(lengths)), lengths - 1, None]
    stored = (torch.stack(each.layers)[..., : plain.filled, :] for each in (own, plain))
    torch.testing.assert_close(logits, transformer.logits(last), **ROUNDING)
    torch.testing.assert_close(*stored, **ROUNDING)


@torch.no_grad()
@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ({}, torch.float32, KernelStep),
        ({}, torch.float64, TorchStep),
        ({"heads": 4}, torch.float32, TorchStep),
        ({"gated": 20}, torch.float32, TorchStep),
        ({"kv_heads": 1}, torch.float32, PlainStep),
        ({"adapters": (("a", 4),)}, torch.float32, PlainStep),
    ],
)
def test_it_takes_only_the_models_that_it_can_run(shape, dtype, kind):
    transformer = model(**shape).to(dtype)
    state = read_prompts(transformer, [Prompt([7, 8], max_new=2)], beam=1, window=None)
    assert type(state.step) is kind


@torch.no_grad()
def test_it_takes_any_number_of_hypotheses():
    prompts = [Prompt([7, 8], max_new=2)] * 64
    assert type(read_prompts(model(), prompts, beam=5, window=None).step) is KernelStep


@torch.no_grad()
@pytest.mark.parametrize("lack", ["no compiler", "failing compiler", "no cache"])
@pytest.mark.parametrize("beam", [0, 3, 30])
def test_without_it_the_outputs_are_the_same(lack, beam, monkeypatch, unloaded, tmp_path):
    transformer, search = model(), Search(eos_id=3, beam=beam)
    prompts = [Prompt([7] * n + [n], 12 - n) for n in range(5)]
    compiled = generate(transformer, prompts, search, 4)
    assert kernels.library()
    kernels.library.cache_clear()
    if lack == "no cache":
        (tmp_path / "file").touch()
        monkeypatch.setenv("XLM_CACHE", str(tmp_path / "file"))
    else:
        monkeypatch.setenv("XLM_CACHE", str(tmp_path / "empty"))
        monkeypatch.setenv("PATH", str(tmp_path))
    if lack == "failing compiler":
        (tmp_path / "gcc").write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / "gcc").chmod(0o755)
    plain = generate(transformer, prompts, search, 4)
    assert kernels.library() is None
    assert [each[0].ids for each in plain] == [each[0].ids for each in compiled]


def test_it_is_compiled_only_once(monkeypatch, unloaded):
    kernels.library()
    kernels.library.cache_clear()
    monkeypatch.setenv("PATH", "")
    assert kernels.library()


@pytest.mark.parametrize("damage", ["zeros", "cut short"])
def test_a_damaged_one_is_rebuilt_and_never_loaded(damage, monkeypatch, unloaded, tmp_path):
    # The damage is done to a copy: this process has the original mapped into its memory.
    kernels.library()
    kernels.library.cache_clear()
    for entry in Cache().folder.glob("kernel-*/"):
        shutil.copytree(entry, tmp_path / "cache" / entry.name)
    monkeypatch.setenv("XLM_CACHE", str(tmp_path / "cache"))
    (library,) = tmp_path.glob("cache/kernel-*/kernels.so")
    sound = library.read_bytes()
    rest = bytes(4096) + sound[8192:] if damage == "zeros" else b""
    library.write_bytes(sound[:4096] + rest)
    assert kernels.library() and library.read_bytes() == sound
