import pytest
import torch
import torch.nn.functional as F

from tests.support import randomised
from xlm.nn import loss as loss_module
from xlm.nn.cache import KVCache
from xlm.nn.transformer import Transformer, TransformerConfig
from xlm.training.muon import Muon, orthogonalise


@pytest.fixture
def transformer():
    torch.manual_seed(0)
    return randomised(Transformer(TransformerConfig(50, 16, 24, layers=2, heads=2))).eval()


def plain_llama(transformer, tokens):
    """The block written out from its definition, for one causal row."""

    def norm(x, layer):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * layer.weight

    def rotate(x):
        angles = torch.arange(len(tokens))[:, None] / 10_000 ** (torch.arange(4) / 4)
        turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(1), angles)
        return torch.cat([turned.real, turned.imag], -1)

    x = transformer.embedding.weight[tokens]
    future = torch.full((len(tokens),) * 2, -torch.inf).triu(1)
    for block in transformer.blocks:
        a, f, h = block.attention, block.feed_forward, norm(x, block.attention_norm)
        q, k, v = (m(h).view(-1, 2, 8).transpose(0, 1) for m in (a.query, a.key, a.value))
        mixed = (rotate(q) @ rotate(k).mT / 8**0.5 + future).softmax(-1) @ v
        x = x + a.output(mixed.transpose(0, 1).flatten(1))
        h = norm(x, block.feed_forward_norm)
        x = x + f.down(F.silu(f.gate(h)) * f.up(h))
    return norm(x, transformer.norm)


def test_the_block_is_llamas(transformer):
    tokens = torch.randint(50, (9,))
    ours, plain = transformer(tokens[None])[0], plain_llama(transformer, tokens)
    torch.testing.assert_close(ours, plain)
    direction, parameters = torch.randn_like(ours), list(transformer.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(each, parameters, direction) for each in (ours, plain)),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("prefix", [0, 3, 6])
def test_who_sees_whom(transformer, prefix):
    tokens = torch.arange(6)[None]
    arguments = {"prefix": torch.tensor([prefix])} if prefix else {}
    before = transformer(tokens, **arguments)
    for changed in range(6):
        after = transformer(tokens + 20 * (torch.arange(6) == changed), **arguments)
        moved = ((after - before).abs().amax(-1) > 1e-6)[0].tolist()
        assert moved == [changed < prefix or changed <= query for query in range(6)]


def test_padding_changes_nothing_and_an_empty_row_is_finite(transformer):
    tokens = torch.randint(50, (3, 8))
    together = transformer(tokens, prefix=torch.tensor([8, 5, 0]))
    torch.testing.assert_close(
        together[1, :5], transformer(tokens[1:2, :5], prefix=torch.tensor([5]))[0]
    )
    assert together.isfinite().all()


def test_selecting_positions_equals_indexing(transformer):
    tokens, select = torch.randint(50, (3, 8)), torch.rand(3, 8) < 0.3
    torch.testing.assert_close(transformer(tokens, select=select), transformer(tokens)[select])


def test_cached_steps_equal_one_pass(transformer):
    tokens, lengths = torch.randint(50, (2, 10)), torch.tensor([6, 3])
    whole = transformer(tokens, prefix=lengths)
    cache, rows = KVCache(lengths, 4), torch.tensor([1, 0, 1])
    with torch.no_grad():
        transformer(tokens[:, :6], prefix=lengths, cache=cache)
        cache.select(rows)
        for step in range(4):
            at = lengths[rows] + step
            hidden = transformer(tokens[rows, at][:, None], positions=at[:, None], cache=cache)
            torch.testing.assert_close(hidden[:, 0], whole[rows, at])


def test_a_window_hides_older_tokens():
    cache = KVCache(torch.tensor([3, 1]), 2, window=3)
    cache.advance(3)
    assert cache.advance(1)[:, 0, 0].int().tolist() == [[0, 1, 1, 1], [1, 0, 0, 1]]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_chunked_loss_equals_the_plain_one(smoothing, monkeypatch):
    monkeypatch.setitem(loss_module._CHUNK_LOGITS, "cpu", 1)
    hidden, weight = (torch.randn(n, 8, dtype=torch.float64, requires_grad=True) for n in (300, 40))
    targets = torch.randint(40, (300,))
    ours = loss_module.output_loss(hidden, weight, targets, smoothing)
    logits = hidden @ weight.T
    plain = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(ours.total, plain)
    torch.testing.assert_close(ours.logged, F.cross_entropy(logits, targets, reduction="sum"))
    gradients = (torch.autograd.grad(total / 3, [hidden, weight]) for total in (ours.total, plain))
    torch.testing.assert_close(*gradients)


def test_orthogonalising_brings_singular_values_near_one():
    values = torch.linalg.svdvals(orthogonalise(torch.randn(3, 16, 48) * 1e-4))
    assert 0.6 < values.min() <= values.max() < 1.25


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_follows_torchs():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((8, 24), (24, 8), (8, 8))]
    moved = []
    for optimizer in (Muon, torch.optim.Muon):
        matrices = [each.clone().requires_grad_() for each in start]
        stepper = optimizer(matrices, lr=0.1, weight_decay=0.1)
        torch.manual_seed(1)
        for _ in range(3):
            for matrix in matrices:
                matrix.grad = torch.randn_like(matrix)
            stepper.step()
        moved.append(matrices)
    torch.testing.assert_close(*moved, atol=0.01, rtol=0)  # torch's rounds to bfloat16
