"""What a GPU pays for: waits, new shapes and memory. Only a simulated card can count them."""

import contextlib
import dataclasses
import math

import pytest
import torch

import xlm
from tests.simulated_gpu.runs import RUNS, gpu_name, train_on_cpu, train_start_of
from tests.simulated_gpu.tensor import usage
from tests.support import randomised
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Search, generate
from xlm.distributed import single
from xlm.nn.transformer import Transformer, TransformerConfig
from xlm.sample import sample_pairs
from xlm.tasks import contrastive

pytestmark = pytest.mark.usefixtures("in_data_folder")
on_cuda = pytest.mark.skipif(gpu_name() != "cuda", reason="this concerns CUDA")
on_mps = pytest.mark.skipif(gpu_name() != "mps", reason="this concerns MPS")


@pytest.fixture(autouse=True)
def _unused_card():
    usage.reset()


@contextlib.contextmanager
def trainer_of(name, folder, **flags):
    """Yield a `Trainer` on the card, for `update`."""
    train_start_of(name)
    settings = RUNS[name] | {"device": gpu_name(), "max_update": 10_000, "max_epoch": 10_000}
    trainer = xlm.Trainer(**settings | flags, savedir=folder)
    with contextlib.closing(trainer):
        yield trainer


def update(trainer):
    """Make the next update, from building its batches to the optimizer's step. Return those."""
    task, batches = trainer.loader.next_batches()
    trainer.train_step(task, batches, 1.0)
    trainer.progress.record_update(seconds=0, skipped=False)
    if trainer.progress.step == trainer.loader.epoch_length:
        trainer.progress.end_epoch()
    return batches


# Waiting for the card


def syncs_of_updates(trainer, count):
    """Yield the batches and the waits of each of `count` updates, after one that fills caches."""
    update(trainer)
    for _ in range(count):
        usage.reset()
        batches = update(trainer)
        yield batches, usage.syncs


@on_cuda
@pytest.mark.parametrize("name", [name for name in RUNS if name != "backtranslation"])
def test_an_update_waits_once(name, tmp_path, monkeypatch):
    with trainer_of(name, tmp_path, precision="auto", dropout=0.1, micro_batch_size=5) as trainer:
        monkeypatch.setattr(contrastive, "CONTRASTED_SHARE", 1)
        for _, syncs in syncs_of_updates(trainer, 2):
            assert syncs.total() == 1, syncs


_ONLY_BACKTRANSLATING = {"masked_share": 0, "word_list_share": 0, "denoise_share": 0}


@on_cuda
def test_backtranslation_also_reads_its_tokens_and_scores_every_eighth_step(tmp_path):
    flags = _ONLY_BACKTRANSLATING | {"precision": "auto", "src_maxlen": 25}
    with trainer_of("backtranslation", tmp_path, **flags) as trainer:
        for (batch,), syncs in syncs_of_updates(trainer, 3):
            assert batch.name.startswith("backtranslation/")
            assert 1 < syncs.total() <= 1 + 2 * math.ceil(24 / 8), syncs


@on_cuda
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_that_end_between_two_reads_are_cut_there(architecture, temperature):
    assert_decodes_as_on_cpu(architecture, temperature=temperature)


def assert_decodes_as_on_cpu(architecture, **settings):
    """With few tokens, rows end at all steps. The longest prompt also runs out of positions."""
    positions = 21 if architecture == "gpt2" else 0
    config = TransformerConfig(9, 16, 24, 2, 2, architecture=architecture, positions=positions)
    transformer = randomised(Transformer(config)).eval()
    prompts = []
    for length in range(1, 20, 2):
        ids = [(length + step * step) % 9 for step in range(length)]
        prompts.append(Prompt(ids, max_new=9 + length % 7, prefix=length // 2, seed=length))
    search = Search(eos_id=3, min_new=2, no_repeat_ngram=2, window=12, **settings)
    with torch.no_grad():
        expected = generate(transformer, prompts, search, batch_size=10)
        hypotheses = generate(transformer.to(gpu_name()), prompts, search, batch_size=10)
    assert len({len(best.ids) for (best,) in expected}) > 2
    for (ours,), (theirs,) in zip(hypotheses, expected, strict=True):
        assert ours.ids == theirs.ids
        assert ours.log_probability == pytest.approx(theirs.log_probability, abs=1e-3)


# New shapes


@on_cuda
def test_16_bit_inference_builds_no_cudnn_plans():
    model = xlm.load(train_on_cpu("causal"), device="cuda", precision="auto")
    model.generate("The dog", max_new_tokens=4)
    model.embed("The dog sleeps.")
    assert not usage.cudnn_plans
    assert torch.backends.cuda.cudnn_sdp_enabled()  # for the rest of the user's program


@on_mps
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("beam", [0, 3, 25])
def test_padded_decoding_writes_the_same(architecture, beam):
    assert_decodes_as_on_cpu(architecture, beam=beam)


@on_mps
@pytest.mark.parametrize("architecture", ["llama", "bert"])
@pytest.mark.parametrize("attention", ["causal", "prefix", "parts"])
def test_padding_changes_no_loss_or_gradient(architecture, attention):
    positions = 11 if architecture == "bert" else 0
    config = TransformerConfig(50, 16, 24, 2, 2, architecture=architecture, positions=positions)
    steps = torch.arange(11).expand(9, 11)
    tokens = (steps * torch.arange(1, 10)[:, None]) % 50
    select = torch.arange(99).view(9, 11) % 3 == 1  # 33 targets, which are padded to 40
    arguments = {
        "causal": {},
        "prefix": {"prefix": torch.arange(9) * 2},
        "parts": {"prefix": torch.full([9], 11), "parts": steps // 4},
    }[attention]

    def results(device):
        transformer = randomised(Transformer(config)).to(device)
        hidden = transformer(tokens.to(device), select=select, **arguments)
        targets = tokens[select].to(device)
        loss = transformer.loss(hidden, targets, smoothing=0.1)
        gradients = torch.autograd.grad(loss.total, list(transformer.parameters()))
        with torch.no_grad():
            validated = transformer.loss(hidden, targets)
        tensors = [hidden, loss.total, validated.total, validated.counts["correct"], *gradients]
        return [tensor.cpu() for tensor in tensors], loss.count

    torch.testing.assert_close(results("mps"), results("cpu"), atol=1e-3, rtol=1e-4)


@on_mps
def test_training_needs_few_graphs(tmp_path):
    with trainer_of("translation", tmp_path, layers=1) as trainer:
        usage.reset()
        for _ in range(40):
            update(trainer)
    assert len(usage.graphs) < 1200  # Without padding, there are 2,900.


@on_mps
def test_batches_of_nearly_one_size_are_decoded_by_the_same_graphs():
    transformer = Transformer(TransformerConfig(9, 16, 24, 1, 2)).to("mps").eval()

    @torch.no_grad()
    def graphs_of(rows, length, steps):
        usage.reset()
        prompts = [Prompt([1] * length, max_new=steps, prefix=length)] * rows
        search = Search(eos_id=3, min_new=steps, beam=2, no_repeat_ngram=3)
        generate(transformer, prompts, search, batch_size=rows)
        return usage.graphs

    first = graphs_of(rows=5, length=9, steps=10)
    assert graphs_of(rows=8, length=16, steps=24) <= first


@on_mps
def test_the_cache_is_freed_now_and_then(tmp_path, monkeypatch):
    monkeypatch.setattr(single, "_MPS_UPDATES_PER_RELEASE", 3)
    xlm.train(**RUNS["causal"] | {"device": "mps", "show_samples": 0}, savedir=tmp_path)
    assert usage.emptied_caches == 2


# Running out of memory


@pytest.mark.parametrize("name", ["causal", "translation", "backtranslation"])
def test_an_update_that_does_not_fit_is_split(name, tmp_path, monkeypatch, caplog):
    """The translator's every update has a contrastive batch, and the other one decodes."""
    monkeypatch.setattr(contrastive, "CONTRASTED_SHARE", 1)
    flags = {"optimizer": "sgd", "layers": 1, "hidden_dim": 512, "batch_tokens": 512}
    if name == "backtranslation":
        flags |= _ONLY_BACKTRANSLATING | {"src_maxlen": 12}

    def weights_after_two_updates(folder, most_bytes):
        with trainer_of(name, tmp_path / folder, **flags) as trainer:
            usage.most_bytes = most_bytes
            for _ in range(2):
                update(trainer)
            return [weight.cpu() for weight in trainer.network.parameters()]

    roomy = weights_after_two_updates("roomy", math.inf)
    cramped = weights_after_two_updates("cramped", usage.largest_tensor / 4)
    assert "split into micro-batches" in caplog.text
    torch.testing.assert_close(cramped, roomy, atol=1e-5, rtol=0)


def test_a_batch_that_is_read_in_pieces_has_the_gradient_of_its_dropout(tokenizer):
    task = xlm.CausalLM(tokenizer, embed_dim=16, heads=2, layers=1, dropout=0.5).to(gpu_name())
    (batch,) = task.train().batches([torch.arange(10, 58).view(4, 12)], ["und"], None)

    def gradients(states_of):
        torch.manual_seed(0)
        return torch.autograd.grad(states_of().sin().sum(), list(task.parameters()))

    whole = dataclasses.replace(batch, divisible=False, rows_at_once=3)
    ours = gradients(lambda: task.hidden(whole))
    expected = gradients(lambda: torch.cat([task.hidden(piece) for piece in batch.split(3)]))
    torch.testing.assert_close([x.cpu() for x in ours], [x.cpu() for x in expected])


def test_prompts_that_do_not_fit_are_translated_in_smaller_batches():
    model = xlm.load(train_on_cpu("translation"), device=gpu_name())
    sources = [source for source, _ in sample_pairs(("en", "de"), 16, seed=1)]
    options = {"to": "de", "beam": 4, "max_new_tokens": 4}
    expected = model.translate(sources, **options)
    usage.most_bytes = usage.largest_tensor / 2
    assert model.translate(sources, **options) == expected


# The simulation itself: each of these bugs passes on a CPU.


class ForgetsTheDevice(xlm.CausalLM):
    def hidden(self, batch, select=None):
        return super().hidden(batch, select) + torch.zeros(self.options.embed_dim)


class CallsNumpy(xlm.CausalLM):
    def hidden(self, batch, select=None):
        states = super().hidden(batch, select)
        assert states.detach().numpy().any()
        return states


class DrawsOnTheCpu(xlm.CausalLM):
    def hidden(self, batch, select=None):
        states = super().hidden(batch, select)
        return states * torch.empty_like(states).uniform_(generator=torch.Generator())


class UsesFloat64(xlm.CausalLM):
    def hidden(self, batch, select=None):
        return super().hidden(batch, select).double().float()


class ReadsTheCard(xlm.CausalLM):
    def hidden(self, batch, select=None):
        states = super().hidden(batch, select)
        assert states.isfinite().all()
        return states


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (ForgetsTheDevice, "on the same device"),
        (CallsNumpy, "to numpy"),
        (DrawsOnTheCpu, "generator"),
        pytest.param(UsesFloat64, "float64", marks=on_mps),
    ],
)
def test_a_planted_bug_is_found(task, message, tmp_path):
    flags = RUNS["causal"] | {"task": task, "max_update": 1, "show_samples": 0}
    xlm.train(**flags | {"device": "cpu"}, savedir=tmp_path / "cpu")
    with pytest.raises((RuntimeError, TypeError), match=message):
        xlm.train(**flags | {"device": gpu_name()}, savedir=tmp_path / "card")


@on_cuda
def test_a_planted_wait_is_counted(tmp_path):
    with trainer_of("causal", tmp_path, task=ReadsTheCard) as trainer:
        assert [syncs.total() for _, syncs in syncs_of_updates(trainer, 1)] == [2]
