import pytest
import torch
import torch.nn.functional as F

import xlm
from tests.support import randomised
from xlm.decoding.search import best_tokens
from xlm.nn import kernels
from xlm.nn import loss as loss_module
from xlm.nn.decode_kernel import KernelStep
from xlm.nn.decode_step import Inputs, PlainStep, TorchStep
from xlm.nn.kv_cache import KVCache
from xlm.nn.ops import RMSNorm, dropout
from xlm.nn.shapes import with_rows
from xlm.nn.transformer import Block, Transformer, TransformerConfig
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
        angles = torch.arange(len(tokens))[:, None] / 10_000 ** (torch.arange(4).double() / 4)
        turned = torch.complex(x[..., :4], x[..., 4:]) * (1j * angles).exp()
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
    transformer.double()
    tokens = torch.randint(50, (9,))
    ours, plain = transformer(tokens[None])[0], plain_llama(transformer, tokens)
    torch.testing.assert_close(ours, plain)
    direction, parameters = torch.randn_like(ours), list(transformer.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(ours, parameters, direction),
        torch.autograd.grad(plain, parameters, direction),
    )


@pytest.mark.parametrize("prefix", [0, 3, 6])
def test_the_attention_mask(transformer, prefix):
    tokens = torch.arange(6)[None]
    arguments = {"prefix": torch.tensor([prefix])} if prefix else {}
    before = transformer(tokens, **arguments)
    for changed in range(6):
        after = transformer(tokens + 20 * (torch.arange(6) == changed), **arguments)
        moved = ((after - before).abs().amax(-1) > 1e-6)[0].tolist()
        assert moved == [changed < prefix or changed <= query for query in range(6)]


def test_padding_changes_nothing_and_an_empty_row_is_finite(transformer):
    transformer.double()
    tokens = torch.randint(50, (3, 8))
    together = transformer(tokens, prefix=torch.tensor([8, 5, 0]))
    torch.testing.assert_close(
        together[1, :5], transformer(tokens[1:2, :5], prefix=torch.tensor([5]))[0]
    )
    assert together.isfinite().all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.25), (torch.float64, 2e-5)])
def test_a_model_can_be_cast(transformer, dtype, tolerance):
    tokens, prefix = torch.randint(50, (2, 8)), torch.tensor([8, 3])
    expected = transformer(tokens, prefix=prefix)
    cast = transformer.to(dtype)(tokens, prefix=prefix)
    cast.sum().backward()
    torch.testing.assert_close(cast.float(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("takes_shortcuts", [True, False])
def test_selecting_positions_equals_indexing(transformer, takes_shortcuts):
    transformer.double().takes_shortcuts = takes_shortcuts
    tokens, select = torch.randint(50, (3, 8)), torch.rand(3, 8) < 0.3
    torch.testing.assert_close(transformer(tokens, select=select), transformer(tokens)[select])


@torch.no_grad()
@pytest.mark.parametrize("kind", [PlainStep, TorchStep, KernelStep])
def test_cached_steps_equal_one_pass_while_hypotheses_change_places(transformer, kind):
    if kind is not KernelStep:
        transformer.double()
    elif not kernels.library():
        pytest.skip("it needs gcc and Linux on x86")
    # The kernel has only float32, in which logits of about 3 agree to five or six digits.
    tolerance = 5e-5 if kind is KernelStep else 1e-9
    prompts = torch.randint(50, (3, 6))
    lengths = torch.tensor([6, 2, 3])
    cache = KVCache(lengths, 5, width=3)
    step = kind(transformer, cache)
    step.prefill(Inputs(prompts, torch.arange(6).expand(3, 6)), lengths, lengths)
    rows = torch.tensor([2, 0])
    cache.select(rows)
    texts = [[prompts[row, : lengths[row]].tolist()] * 3 for row in rows]
    for written in range(5):
        tokens = torch.randint(50, (2, 3))
        parents = torch.randint(3, (2, 3))
        cache.follow(parents)
        logits = step(Inputs(tokens, lengths[rows, None] + written))
        for n, row in enumerate(rows):
            texts[n] = [[*texts[n][p], int(t)] for p, t in zip(parents[n], tokens[n], strict=True)]
            whole = transformer(torch.tensor(texts[n]), prefix=lengths[row].expand(3))
            expected = transformer.logits(whole[:, -1])
            torch.testing.assert_close(logits[n], expected, atol=tolerance, rtol=0)


def test_a_window_hides_older_tokens():
    cache = KVCache(torch.tensor([3, 1]), 2, window=3)
    cache.advance(3)
    assert cache.advance(1)[:, 0, 0].exp().tolist() == [[0, 1, 1, 1], [1, 0, 0, 1]]
    assert cache.advance(1)[:, 0, 0].exp().tolist() == [[0, 0, 1, 1, 1], [1, 0, 0, 1, 1]]


@pytest.mark.parametrize(("vocab", "count"), [(4096, 1), (4001, 6), (4063, 15), (3, 6)])
def test_the_best_tokens_are_topks(vocab, count):
    scores = torch.randn(4, 5, vocab)
    scores[0, :, -1], scores[1, :, :2], scores[2, :, :-count] = 9, torch.tensor([8, 7]), -torch.inf
    torch.testing.assert_close(best_tokens(scores, count), tuple(scores.topk(min(count, vocab))))


def test_the_norm_and_its_gradient_are_torchs():
    norm, x = RMSNorm(8, 1e-2).double(), torch.randn(2, 3, 8, dtype=torch.float64)
    inputs, direction = [x.requires_grad_(), norm.weight], torch.randn_like(x)
    torch.nn.init.normal_(norm.weight)
    results = norm(x), F.rms_norm(x, [8], norm.weight, 1e-2)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, direction)) for y in results))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    result = dropout(torch.ones(100_001, 5), rate)
    assert result.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert (result == 0).float().mean(0).tolist() == pytest.approx([rate] * 5, abs=0.01)
    torch.testing.assert_close(result.T.corrcoef(), torch.eye(5), atol=0.02, rtol=0)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_chunked_loss_equals_the_plain_one(smoothing, monkeypatch):
    monkeypatch.setattr(loss_module, "CPU_CHUNK_LOGITS", 1)
    hidden, weight = (torch.randn(n, 8, dtype=torch.float64, requires_grad=True) for n in (300, 40))
    targets = torch.randint(40, (300,))
    ours = loss_module.output_loss(hidden, weight, targets, smoothing)
    logits = hidden @ weight.T
    plain = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(ours.total, plain)
    torch.testing.assert_close(ours.logged, F.cross_entropy(logits, targets, reduction="sum"))
    gradients = (torch.autograd.grad(total / 3, [hidden, weight]) for total in (ours.total, plain))
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        scored = loss_module.output_loss(hidden, weight, targets, smoothing)
    torch.testing.assert_close(scored.total, plain)
    unchunked = loss_module.loss_of_logits(logits, targets, smoothing)
    torch.testing.assert_close((unchunked.total, unchunked.logged), (ours.total, ours.logged))


@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_rdrop_adds_the_gradient_of_the_divergence_from_the_twin(smoothing, padding, monkeypatch):
    monkeypatch.setattr(loss_module, "CPU_CHUNK_LOGITS", 1)
    monkeypatch.setattr(
        loss_module, "padded_rows", lambda rows, value=0: with_rows(rows, 600 + padding, value)
    )
    shapes = [(600, 8), (40, 8), (40,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    hidden, weight, bias = inputs
    targets = torch.randint(40, (300,)).repeat(2)

    logits = F.linear(*inputs)
    plain = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    first, second = logits.log_softmax(-1).chunk(2)
    divergence = F.kl_div(first, second.detach(), reduction="sum", log_target=True)
    divergence += F.kl_div(second, first.detach(), reduction="sum", log_target=True)
    expected = torch.autograd.grad(plain + 2.5 * divergence, inputs)

    chunked = loss_module.output_loss(hidden, weight, targets, smoothing, bias, rdrop=2.5)
    unchunked = loss_module.loss_of_logits(F.linear(*inputs), targets, smoothing, rdrop=2.5)
    for loss in (chunked, unchunked):
        torch.testing.assert_close(loss.total, plain)
        torch.testing.assert_close(torch.autograd.grad(loss.total, inputs), expected)


@pytest.mark.parametrize("rows", [16, 264])
@pytest.mark.parametrize("scale", [1e-9, 1e3])
def test_orthogonalising_keeps_the_directions_and_evens_their_lengths(rows, scale):
    left, _, right = torch.linalg.svd(torch.randn(2, rows, rows + 8), full_matrices=False)
    values = scale * torch.logspace(0, -1.2, rows)
    evened = left.mT @ orthogonalise(left * values @ right) @ right.mT
    lengths = evened.diagonal(dim1=1, dim2=2)
    assert 0.65 < lengths.min() <= lengths.max() < 1.25
    torch.testing.assert_close(evened, lengths.diag_embed(), atol=1e-3, rtol=0)
    assert not orthogonalise(torch.zeros(1, rows, rows)).any()


def test_muon_is_nesterov_momentum_on_each_matrix_alone():
    torch.manual_seed(0)
    matrices = [torch.randn(shape) for shape in ((8, 24), (24, 8), (8, 8))]
    expected = [(each.clone(), torch.zeros_like(each)) for each in matrices]
    optimizer = Muon(matrices, lr=0.1, weight_decay=0.2, momentum=0.9)
    for _ in range(3):
        for matrix, (plain, momentum) in zip(matrices, expected, strict=True):
            matrix.grad = torch.randn_like(matrix)
            direction = matrix.grad + 0.9 * momentum.mul_(0.9).add_(matrix.grad)
            if len(matrix) == 24:
                step = orthogonalise(direction.T[None])[0].T * 3**0.5
            else:
                step = orthogonalise(direction[None])[0]
            plain.mul_(0.98).sub_(0.1 * step)
        optimizer.step()
    torch.testing.assert_close(matrices, [plain for plain, _ in expected])


def test_the_standard_initialization_has_no_tricks():
    torch.manual_seed(0)
    config = TransformerConfig(1000, 64, 64, layers=3, heads=4)
    new = Transformer(config, weight_init="standard", far_heads=True, target_position=512)
    assert abs(new.embedding.weight.mean()) < 0.02 * config.embed_std
    for name, weight in new.named_parameters():
        if weight.dim() == 1:
            assert (weight == 1).all(), name
        elif name.startswith("blocks."):
            # torch's default is uniform within 1 / √inputs.
            assert 0.12 < weight.abs().max() <= 0.125, name


def test_a_block_that_is_built_alone_has_random_weights():
    block = Block(TransformerConfig(50, 64, 64, layers=1, heads=4), layer=0)
    for weight in block.parameters():
        assert weight.dim() == 1 or 0.12 < weight.abs().max() <= 0.125


@pytest.mark.parametrize(("width", "heads"), [(128, 4), (256, 8), (256, 4)])
@pytest.mark.usefixtures("no_compiler")
def test_a_new_model_looks_at_neighbours_and_favours_no_token(width, heads, monkeypatch):
    torch.manual_seed(0)
    new, attention = Transformer(TransformerConfig(1000, width, 8, 1, heads)), []

    def spy(queries, keys, values, *_, **__):
        attention.append((queries @ keys.mT / keys.size(-1) ** 0.5).softmax(-1))
        return values

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    tokens = torch.randint(1000, (64, 21))
    logits = new.logits(new(tokens))
    assert (attention[0][:, :4, 10].mean(0).argmax(-1) - 10).tolist() == [-1, 1, -2, 2]
    assert logits.softmax(-1).gather(2, tokens[:, :, None]).mean() < 0.01


def test_tlm_leaves_half_the_upper_heads_free_to_search_the_other_sentence(tokenizer):
    def peaked(**flags):
        task = xlm.TranslationLM(tokenizer, embed_dim=128, heads=4, layers=2, **flags)
        biases = (block.attention.query.weight.sum(1) for block in task.transformer.layers)
        return [(bias.view(4, -1).norm(dim=1) > 10).tolist() for bias in biases]

    assert peaked(translate_share=1) == [[True] * 4] * 2
    assert peaked(translate_share=0.5) == [[True] * 4, [True, True, False, False]]


@pytest.mark.parametrize(("width", "heads"), [(128, 4), (256, 4)])
@pytest.mark.usefixtures("no_compiler")
def test_a_new_translator_looks_at_the_diagonal_of_its_source(width, heads, monkeypatch):
    torch.manual_seed(0)
    config, attention = TransformerConfig(1000, width, 8, 2, heads), []

    def spy(queries, keys, values, *_, **__):
        attention.append((queries @ keys.mT / keys.size(-1) ** 0.5).softmax(-1).mean(0))
        return values

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    positions = torch.cat([torch.arange(60), 512 + torch.arange(40)])[None]
    Transformer(config, target_position=512)(torch.randint(1000, (64, 100)), positions=positions)
    for n in (10, 30):
        near, far = attention[1][:, 60 + n].chunk(2)
        assert near.argmax(-1).tolist() == [60 + n - 1, 60 + n + 1]
        assert (far[:, n - 5 : n + 6].sum(-1) > 0.5).all()  # evenly spread, 0.11
        assert (far.amax(-1) < 0.3).all()


@pytest.mark.parametrize(("width", "heads"), [(128, 4), (192, 6), (96, 3)])
def test_a_new_translator_favours_the_tokens_on_that_diagonal(width, heads):
    torch.manual_seed(0)
    new = Transformer(TransformerConfig(1000, width, 8, 4, heads), target_position=512)
    tokens = torch.randint(1000, (64, 100))
    positions = torch.cat([torch.arange(60), 512 + torch.arange(40)])[None]
    logits = new.logits(new(tokens, positions=positions))[:, 60 + 10]
    on, off = (logits.gather(1, tokens[:, n - 2 : n + 3]).mean() - logits.mean() for n in (10, 50))
    assert on > 1 > 0.3 > off.abs()


def test_the_qk_norm_switch_keeps_the_tuned_initialization():
    weights = []
    for qk_norm in (False, True):
        torch.manual_seed(0)
        sizes = {"vocab_size": 50, "embed_dim": 32, "intermediate_size": 64, "layers": 2}
        config = TransformerConfig(**sizes, heads=4, qk_norm=qk_norm)
        weights.append(Transformer(config, target_position=512).state_dict())
    plain, normed = weights
    assert all(torch.equal(weight, normed[name]) for name, weight in plain.items())
