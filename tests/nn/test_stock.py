"""A changed model stays the researcher's model: in training, in decoding and in exporting."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import xlm
from tests.support import ROOT, SPECK, randomised, same_weights, state_of, write
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Search, generate
from xlm.decoding.states import CachedState, RecomputedState, read_prompts
from xlm.nn import transformer as model_code
from xlm.nn.attention import AttentionMask, attend
from xlm.nn.decode_step import PlainStep
from xlm.nn.ops import Linear, RMSNorm
from xlm.nn.stock import (
    FINGERPRINT_TOLERANCE,
    FINGERPRINTS,
    EquivalentForward,
    check_shortcuts,
    find_change,
    fingerprint,
)
from xlm.nn.transformer import ARCHITECTURES, Attention, FeedForward, Transformer, TransformerConfig

CONFIG = TransformerConfig(vocab_size=50, embed_dim=16, intermediate_size=24, layers=2, heads=2)
EOS = 3
PROMPTS = [
    Prompt([7, 8, 9, 10, 11][:length], max_new=8, prefix=length // 2) for length in (1, 5, 3)
]


class ReluFeedForward(FeedForward):
    def forward(self, x):
        return self.down(F.relu(self.gate(x)) * self.up(x))


class TokenShift(FeedForward):
    """It mixes in the previous token, which a KV cache does not hold."""

    def forward(self, x):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)))


class CachelessAttention(nn.Module):
    """It knows nothing of the cache, nor of skipped positions."""

    def __init__(self, config, layer):
        super().__init__()
        self.inputs = nn.Linear(config.embed_dim, 3 * config.embed_dim)
        self.output = nn.Linear(config.embed_dim, config.embed_dim)

    def forward(self, x, context):
        queries, keys, values = self.inputs(x)[:, None].chunk(3, -1)
        attended = attend(queries, keys, values, AttentionMask(causal=True), 0)
        return self.output(attended.flatten(2))


def add_qk_norm(model):
    for block in model.blocks:
        block.attention.query_norm = RMSNorm(8)
        block.attention.key_norm = RMSNorm(8)


def cap_logits(model):
    model.logits = lambda hidden: 2 * Transformer.logits(model, hidden).tanh()


def set_attribute(path, make_value):
    def change(model):
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, make_value(model))

    return change


# Changes with which a KV cache still works.
CHANGES = {
    "QK-norm": add_qk_norm,
    "subclass": set_attribute("blocks.1.feed_forward", lambda _: ReluFeedForward(CONFIG)),
    "other class": set_attribute("blocks.0.feed_forward", lambda _: nn.Linear(16, 16)),
    "wrapped projection": set_attribute(
        "blocks.0.attention.key", lambda _: nn.Sequential(Linear(16, 16), nn.Tanh())
    ),
    "bias": set_attribute("blocks.0.attention.value.bias", lambda _: nn.Parameter(torch.ones(16))),
    "head": lambda model: model.before_head.append(nn.Tanh()),
    "activation": set_attribute("blocks.0.feed_forward.activation", lambda _: "geglu"),
    "eps": set_attribute("norm.eps", lambda _: 3.0),
    "instance's forward": set_attribute("blocks.0.feed_forward.forward", lambda _: torch.sin),
    "instance's logits": cap_logits,
    "hook": lambda model: model.blocks[0].attention.query.register_forward_hook(
        lambda _, inputs, output: -output
    ),
    "pre-hook": lambda model: model.norm.register_forward_pre_hook(lambda _, x: x[0].relu()),
    "parametrization": lambda model: parametrizations.weight_norm(model.blocks[0].attention.key),
    "fewer blocks": lambda model: model.blocks.pop(1),
}
CACHELESS_CHANGES = {
    "attention": set_attribute("blocks.1.attention", lambda _: CachelessAttention(CONFIG, 1)),
    "token shift": set_attribute("blocks.1.feed_forward", lambda _: TokenShift(CONFIG)),
    "shared block": set_attribute("blocks.1", lambda model: model.blocks[0]),
}


def changed_model(change):
    model = Transformer(CONFIG)
    change(model)
    return randomised(model).eval()


@torch.no_grad()
def assert_decodes_as_its_forward(model, prompts=PROMPTS, beam=3):
    """Each output must have the log-probability that one whole pass gives it."""
    outputs = generate(model, prompts, Search(EOS, min_new=99, beam=beam), batch_size=8)
    for prompt, (output,) in zip(prompts, outputs, strict=True):
        tokens = torch.tensor([[*prompt.ids, *output.ids[:-1]]])
        hidden = model(tokens, prefix=torch.tensor([prompt.prefix]))
        log_probs = model.logits(hidden)[0, len(prompt.ids) - 1 :].log_softmax(-1)
        expected = log_probs.gather(1, torch.tensor(output.ids)[:, None]).sum()
        # Eight float32 terms of about 2 round by 1e-5; the wrong block is off by 0.1 or more.
        assert output.log_probability == pytest.approx(float(expected), abs=1e-3)


@torch.no_grad()
def state_for(model):
    return read_prompts(model, PROMPTS, beam=1, window=None)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_stock_code_gives_the_stored_fingerprints(architecture):
    positions = 32 if ARCHITECTURES[architecture].positions == "learned" else 0
    config = TransformerConfig(50, 16, 24, 2, 2, architecture=architecture, positions=positions)
    computed = fingerprint(config)
    # A tenth of the tolerance covers the stored digits, and shows that this CPU is not near it.
    stored = pytest.approx(FINGERPRINTS.get(architecture), abs=FINGERPRINT_TOLERANCE / 10)
    assert computed == stored, (
        "The model computes something else now. For an experiment that is as it should be: it "
        "decodes by its own forward, and is not exported. To change xlm's stock model, make the "
        "same change in decode_step.py, kernels/decode.c and xlm/huggingface, and then set "
        f"FINGERPRINTS[{architecture!r}] in stock.py to {tuple(round(x, 7) for x in computed)}."
    )
    assert find_change(Transformer(config)) is None


def test_settings_of_a_run_are_no_change():
    model = Transformer(CONFIG).requires_grad_(False).double()
    model.checkpoint_activations = True
    model.embedding.sparse = True
    model.blocks[0].dropout = 0.3
    model.blocks[0].note = "an attribute that nothing reads"
    EquivalentForward.install(model.blocks[1], model.blocks[1].forward)
    assert find_change(model) is None
    assert type(state_for(model).step) is not PlainStep


def test_a_wrapper_does_not_hide_a_replaced_forward():
    model = Transformer(CONFIG)
    model.blocks[0].forward = lambda x, context: x
    EquivalentForward.install(model.blocks[0], model.blocks[0].forward)
    assert find_change(model) == "transformer.blocks.0.forward has been changed"


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_instance_decodes_by_its_own_forward_with_a_cache(name):
    model = changed_model(CHANGES[name])
    assert find_change(model).startswith("transformer")
    assert type(state_for(model).step) is PlainStep
    assert_decodes_as_its_forward(model)


@pytest.mark.parametrize("beam", [0, 3, 30])
@pytest.mark.parametrize("name", CACHELESS_CHANGES)
def test_a_model_that_cannot_use_the_cache_is_recomputed(name, beam):
    model = changed_model(CACHELESS_CHANGES[name])
    assert isinstance(state_for(model), RecomputedState)
    assert_decodes_as_its_forward(model, beam=beam)


@torch.no_grad()
def test_recomputing_continues_positions_segments_and_tags_as_the_cache_does():
    model = randomised(Transformer(TransformerConfig(50, 16, 24, 2, 2, segments=2))).double()
    prompts = [
        Prompt([5, 6, 7], 4, 2, positions=[0, 1, 40], segments=[0, 0, 1], added=[[9], [-1], [8]]),
        Prompt([8, 9], 4, 1, positions=[0, 40], segments=[1, 0], added=[[-1], [4]]),
    ]
    cached = CachedState(model, prompts, beam=2, window=None, is_stock=True)
    recomputed = RecomputedState(model, prompts, window=None)
    for parents in ([[0, 0], [0, 0]], [[1, 0], [1, 1]], [[0, 1], [1, 0]]):
        tokens = torch.randint(50, (2, 2))
        for state in (cached, recomputed):
            state.advance(tokens, torch.tensor(parents))
        torch.testing.assert_close(recomputed.logits(), cached.logits())


@torch.no_grad()
def test_recomputing_reads_only_its_window():
    model = randomised(Transformer(CONFIG)).double()
    state = RecomputedState(model, [Prompt([5, 6, 7, 8, 9])], window=3)
    expected = model.logits(model(torch.tensor([[7, 8, 9]])))[:, -1:]
    torch.testing.assert_close(state.logits(), expected)


def test_a_change_is_not_missed_while_new_blocks_are_the_identity(monkeypatch):
    monkeypatch.setattr(model_code, "FeedForward", TokenShift)
    model = Transformer(CONFIG).eval()
    assert not model.blocks[0].feed_forward.down.weight.any()
    assert find_change(model)
    assert_decodes_as_its_forward(model)
    assert_decodes_as_its_forward(randomised(model))  # as after further training


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (model_code, "FeedForward", ReluFeedForward),
        (model_code, "Attention", CachelessAttention),
        (model_code, "attend", lambda queries, *rest: attend(queries / 2, *rest)),
        (FeedForward, "forward", ReluFeedForward.forward),
        (Attention, "forward", lambda self, x, context: self.output(x)),
        (RMSNorm, "forward", lambda self, x: self.weight * x.tanh()),
        (F, "silu", F.gelu),
    ],
)
def test_patched_code_is_noticed_even_after_decoding(owner, name, value, monkeypatch):
    assert_decodes_as_its_forward(randomised(Transformer(CONFIG)).eval())
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        model = randomised(Transformer(CONFIG)).eval()
        assert "edited or patched" in find_change(model)
        assert_decodes_as_its_forward(model)
    assert find_change(Transformer(CONFIG)) is None


def test_a_hook_on_all_modules_is_a_change():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "hook" in find_change(Transformer(CONFIG))


def test_checking_leaves_the_random_numbers_and_the_model_alone(monkeypatch):
    monkeypatch.setattr(model_code, "Attention", CachelessAttention)  # It draws when it is built.
    model = Transformer(CONFIG)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    rng_state = torch.get_rng_state()
    check_shortcuts(model)
    state_for(model)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "takes_shortcuts"),
    [
        (add_qk_norm, True),
        (CACHELESS_CHANGES["attention"], True),
        (CACHELESS_CHANGES["token shift"], False),
        (cap_logits, False),
    ],
)
def test_training_keeps_only_the_shortcuts_that_leave_the_loss_as_it_is(change, takes_shortcuts):
    model = Transformer(CONFIG)
    change(model)
    check_shortcuts(model)
    assert model.takes_shortcuts == takes_shortcuts
    randomised(model).double()
    tokens = torch.randint(50, (3, 8))
    select = tokens % 3 == 0
    expected = F.cross_entropy(model.logits(model(tokens)[select]), tokens[select], reduction="sum")
    loss = model.loss(model(tokens, select=select), tokens[select])
    torch.testing.assert_close(loss.total, expected)


def test_the_tuned_initialization_leaves_a_researchers_layers_alone(monkeypatch):
    class Bottleneck(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.down = nn.Linear(config.embed_dim, 4)
            self.up = Linear(4, config.embed_dim)
            nn.init.constant_(self.up.weight, 0.5)

    monkeypatch.setattr(model_code, "FeedForward", Bottleneck)
    monkeypatch.setattr(model_code, "Attention", CachelessAttention)
    for block in Transformer(CONFIG, target_position=512).blocks:
        assert (block.feed_forward.up.weight == 0.5).all()
        assert block.feed_forward.down.weight.any() and block.attention.output.weight.any()


OWN_BLOCK = """
import torch
import xlm


class Mixer(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = torch.nn.Linear(width, width, bias=False)

    def forward(self, x, context):
        return x + self.mix(x.cumsum(1)).tanh()


class Mixed(xlm.CausalLM):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.transformer.blocks[-1] = Mixer(self.options.embed_dim)
"""


@pytest.fixture
def _own_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.usefixtures("_own_modules")
def test_a_block_of_another_class_trains_with_muon_resumes_and_loads(train):
    write("own_block.py", OWN_BLOCK)
    flags = {"task": "own_block:Mixed", "layers": 2, "max_update": 6, "optimizer": "muon"}
    train(**flags, savedir="whole")
    train(**flags, stop_after=3)
    xlm.train(re_training="checkpoints", task=flags["task"], device="cpu")
    assert same_weights("whole", "checkpoints")
    muon_state, _ = state_of("checkpoints")["optimizer"]
    assert len(muon_state) == 7 + 1  # the stock block's matrices, and the mixer's
    (task,) = xlm.load("checkpoints", task=flags["task"], device="cpu").tasks.values()
    assert_decodes_as_its_forward(task.transformer)


@pytest.mark.usefixtures("_own_modules")
@pytest.mark.parametrize("tasks", [("causal", "own_block:Mixed"), ("own_block:Mixed", "causal")])
def test_fine_tuning_with_other_blocks_is_refused(train, corpus, tasks):
    write("own_block.py", OWN_BLOCK)
    train(task=tasks[0], max_update=1, savedir="base")
    with pytest.raises(xlm.OptionError, match=r"blocks of --init .* differ.*blocks\.0\."):
        xlm.train(init="base", task=tasks[1], train=corpus, max_update=1, device="cpu")


@pytest.mark.usefixtures("_own_modules")
def test_the_example_in_the_docs_decodes_as_its_forward_and_is_not_exported(train, corpus):
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    section = page.split("## Changing the block")[1]
    write("qk_norm.py", re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0])
    train(task="qk_norm:QKNorm", layers=2, max_update=10)
    model = xlm.load("checkpoints", task="qk_norm:QKNorm", device="cpu")
    (task,) = model.tasks.values()
    assert (task.transformer.blocks[1].attention.key_norm.weight != 1).any()  # It has been trained.
    assert_decodes_as_its_forward(task.transformer)
    scores = model.evaluate(corpus, metrics="bleu", to="de", beam=1)
    assert any(name.endswith("bleu") for name in scores)
    with pytest.raises(xlm.CheckpointError, match=r"attention\.query_norm.*cannot be exported"):
        model.export("exported")


IN_THE_EDITED_COPY = """
import sys

import pytest

import xlm
from tests.nn.test_stock import assert_decodes_as_its_forward
from tests.support import SPECK, randomised

assert "edited" in xlm.__file__
stock_checkpoint, corpus, architecture = sys.argv[1:]
with pytest.raises(xlm.CheckpointError, match="trained with the stock model"):
    xlm.load(stock_checkpoint, device="cpu")
model = xlm.train(**SPECK, train=corpus, architecture=architecture, max_update=1, savedir="run")
assert_decodes_as_its_forward(randomised(model.tasks["causal"].transformer))
with pytest.raises(xlm.CheckpointError, match="edited or patched.*cannot be exported"):
    model.export("exported")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "old", "new"),
    [
        ("llama", "swiglu(self.gate(x), ", "torch.mul(self.gate(x).relu(), "),
        ("gpt2", '"tanh"', '"none"'),
    ],
)
def test_an_edited_source_decodes_as_its_forward_and_is_not_exported(
    corpus, tmp_path, architecture, old, new
):
    model = xlm.train(**SPECK, train=corpus, task="causal", architecture=architecture, max_update=1)
    copy = tmp_path / "edited"
    shutil.copytree(ROOT / "xlm", copy / "xlm")
    source = copy / "xlm/nn/transformer.py"
    write(source, source.read_text("utf-8").replace(old, new))
    command = [sys.executable, "-c", IN_THE_EDITED_COPY, str(model.path), corpus, architecture]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(copy), str(ROOT)])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    with pytest.raises(xlm.CheckpointError, match="this is the stock code"):
        xlm.load("run", device="cpu")
