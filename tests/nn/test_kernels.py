"""Each C kernel against torch in float64, and the choice of a CPU's fastest product."""

import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import xlm
from tests.support import ROOT, SPECK, metrics_of, randomised, same_weights
from xlm.nn import cpu_ops, kernels, ops
from xlm.nn.attention import AttentionMask, attend, dense_mask
from xlm.nn.device import has_bfloat16
from xlm.nn.loss import loss_of_logits, output_loss
from xlm.nn.matmul import add_product, matmul
from xlm.nn.rotary import Rotation
from xlm.nn.stock import check_shortcuts
from xlm.nn.transformer import Transformer, TransformerConfig
from xlm.training.muon import orthogonalise

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("gcc"),
    reason="the kernels need gcc and Linux on x86",
)
needs_bfloat16 = pytest.mark.skipif(not has_bfloat16(CPU), reason="this CPU has no bfloat16")

# Sums of up to 600 terms of about 1 in float32.
ROUNDING = {"atol": 2e-4, "rtol": 1e-4}
# Around a vector, a tile and a block, on each side.
SHAPES = [(1, 1, 1), (5, 3, 17), (7, 33, 64), (49, 257, 65), (100, 515, 259), (300, 16, 7)]


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def calls(monkeypatch):
    """The names of the kernels that have run."""
    names = []
    call = kernels.call

    def noting(name, *arguments):
        names.append(name)
        call(name, *arguments)

    monkeypatch.setattr(kernels, "call", noting)
    return names


def layouts(*shape):
    """Random matrices that are stored by rows, by columns, with gaps, and with no stride of 1."""
    *stack, rows, columns = shape
    yield torch.randn(shape)
    yield torch.randn(*stack, columns, rows).mT
    yield torch.randn(*stack, rows, columns + 3)[..., 1:-2]
    yield torch.randn(*stack, rows, 2 * columns)[..., ::2]


def assert_like_float64(function, *inputs):
    """Compare the result and the gradients. float64 takes no kernel."""
    results = []
    for dtype in (torch.float32, torch.float64):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        result = function(*leaves)
        direction = torch.arange(result.numel()).sin().view(result.shape).to(dtype)
        gradients = torch.autograd.grad(result, leaves, direction)
        results.append([x.double() for x in (result, *gradients)])
    torch.testing.assert_close(*results, **ROUNDING)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_the_product_at_any_shape_and_layout(rows, depth, columns, calls):
    for a in layouts(rows, depth):
        for b in layouts(depth, columns):
            expected = (a.double() @ b.double()).float()
            torch.testing.assert_close(matmul(a, b), expected, **ROUNDING)
            total = torch.ones(rows, columns)
            add_product(total, a, b)
            torch.testing.assert_close(total, expected + 1, **ROUNDING)
    assert len(calls) == 32


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", [(5, 7, 30), (2, 50, 17), (1, 260, 270)])
def test_muons_steps(shape, calls):
    matrices = torch.randn(shape)
    expected = orthogonalise(matrices.double()).float()
    torch.testing.assert_close(orthogonalise(matrices), expected, **ROUNDING)
    assert calls == ["orthogonalise"]
    assert not orthogonalise(0 * matrices).any()
    if has_bfloat16(CPU):
        assert (orthogonalise(matrices, rounded=True) - expected).norm() < 0.05 * expected.norm()


@needs_bfloat16
@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_a_rounded_product_rounds_its_operands(rows, depth, columns, compiler, request):
    if not compiler:
        request.getfixturevalue("no_compiler")
    for a, b in zip(layouts(rows, depth), layouts(depth, columns), strict=True):
        expected = (a.bfloat16().double() @ b.bfloat16().double()).float()
        is_exact = compiler and not torch.cpu._is_amx_tile_supported()
        rtol = 1e-4 if is_exact else 2**-7  # oneDNN rounds the result too
        torch.testing.assert_close(matmul(a, b, rounded=True), expected, atol=2e-4, rtol=rtol)


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_a_layer_without_a_compiler(rows, depth, columns):
    inputs = torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)
    assert_like_float64(ops.linear, *inputs)


def test_a_row_of_a_product_depends_on_no_other_and_on_no_thread():
    a, b = torch.randn(200, 300), torch.randn(300, 100)
    whole = matmul(a, b)
    torch.set_num_threads(4)
    try:
        assert torch.equal(matmul(a, b), whole)
    finally:
        torch.set_num_threads(1)
    assert torch.equal(matmul(a[57:60], b), whole[57:60])


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ops.linear(torch.randn(20, 5), torch.randn(4, 6), None)
    with pytest.raises(RuntimeError, match="out of bounds"):
        output_loss(torch.randn(2, 4), torch.randn(5, 4), torch.tensor([1, 5]))


def test_a_layers_result_can_be_changed_in_place(calls):
    inputs = torch.randn(3, 7, 20), torch.randn(9, 20), torch.randn(9)
    assert_like_float64(lambda *arguments: ops.linear(*arguments).relu_(), *inputs)
    assert calls == ["linear_forward", "linear_backward"]


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("width", [1, 6, 16, 50])
def test_the_layers_between_products(width, calls):
    def norm(x, weight):
        return torch.func.functional_call(ops.RMSNorm(width), {"weight": weight}, x)

    x = 10 * torch.randn(3, 15, 2, 2 * width)
    assert_like_float64(norm, x[..., :width], torch.randn(width))
    assert_like_float64(ops.swiglu, x, torch.randn_like(x))
    for rows in (1, 3):
        positions = torch.randint(100, (rows, 15))
        rotation = Rotation.at(positions, torch.rand(width))
        assert_like_float64(rotation.apply, x)
    assert set(calls) == {"rms_norm", "rms_norm_backward", "swiglu", "swiglu_backward", "rotate"}


@pytest.mark.usefixtures("threads")
def test_dropout_drops_the_same_units_as_without_the_kernel(calls):
    def dropped(x):
        torch.manual_seed(0)
        return ops.dropout(x, 0.3)

    assert_like_float64(dropped, torch.randn(37, 51).T)
    assert calls == ["dropout"] * 2


def test_swiglu_at_the_extremes():
    gate = torch.tensor([-1e30, -200, -81, 0, 81, 200, 1e30, torch.nan])
    result = ops.swiglu(gate, torch.ones(8))
    torch.testing.assert_close(result, F.silu(gate), atol=1e-4, rtol=1e-6, equal_nan=True)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("vocab_size", [1, 5, 16, 1003])
def test_the_loss(vocab_size, calls):
    targets = torch.randint(vocab_size, (37,))
    hidden, weight = 3 * torch.randn(37, 8), torch.randn(vocab_size, 8)
    assert_like_float64(lambda *inputs: output_loss(*inputs, targets).total, hidden, weight)
    expected = loss_of_logits(hidden @ weight.T, targets).total
    torch.testing.assert_close(output_loss(hidden, weight, targets).total, expected, **ROUNDING)
    assert "cross_entropy" in calls


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_reaches_the_loss(poison):
    model = randomised(Transformer(TransformerConfig(20, 32, 24, 1, 2)))
    for parameter in model.parameters():
        original = parameter.detach().clone()
        parameter.data.view(-1)[3] = poison
        tokens = torch.arange(20).view(2, 10)
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(CPU)):
            loss = model.loss(model(tokens).flatten(0, 1), tokens.flatten())
        assert not loss.total.isfinite()
        parameter.data.copy_(original)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("kind", ["causal", "full", "prefix", "shared"])
@pytest.mark.parametrize(("time", "head_dim"), [(1, 16), (17, 32), (36, 80), (77, 16)])
def test_attention(kind, time, head_dim, calls):
    def attention(queries, keys, values):
        masks = {
            "causal": AttentionMask(causal=True),
            "full": AttentionMask(),
            "prefix": dense_mask(torch.tensor([0, time // 2]), None, time, queries),
            "shared": dense_mask(None, None, time, queries, reach=3),
        }
        return attend(queries, keys, values, masks[kind], dropout=0)

    assert_like_float64(attention, *(2 * torch.randn(3, 2, 3, time, head_dim)))
    assert calls == ["attention_forward", "attention_backward"]


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("is_causal", [False, True])
def test_attentions_dropout_drops_the_same_weights_in_both_passes(is_causal):
    time = 48
    queries, keys, values = torch.randn(3, 2, time, 2, time)

    def dropped(*inputs):
        torch.manual_seed(0)
        return cpu_ops.Attention.apply(*inputs, None, is_causal, 0.25)

    # With the identity for values, the result shows the weights: [batch, heads, queries, keys].
    identity = torch.eye(time)[None, :, None].expand_as(values)
    is_kept = dropped(queries, keys, identity).transpose(1, 2) > 0
    is_visible = torch.ones(time, time).tril(0 if is_causal else time).bool()
    assert is_kept[..., is_visible].float().mean() == pytest.approx(0.75, abs=0.03)
    for axis in range(4):  # Neighbours are dropped independently.
        both_are_kept = is_kept & is_kept.roll(1, axis)
        assert is_causal or both_are_kept.float().mean() == pytest.approx(0.75**2, abs=0.03)

    def attention(queries, keys, values):
        if queries.dtype == torch.float32:
            return dropped(queries, keys, values)
        scores = torch.einsum("bqhd,bkhd->bhqk", queries, keys) / time**0.5
        weights = scores.where(is_visible, -torch.inf).softmax(-1) * is_kept / 0.75
        return torch.einsum("bhqk,bkhd->bqhd", weights, values)

    assert_like_float64(attention, queries, keys, values)


def test_an_edit_of_the_torch_code_turns_them_off(monkeypatch):
    model = randomised(Transformer(TransformerConfig(20, 32, 24, 1, 2)))
    tokens = torch.arange(20).view(2, 10)
    stock = model(tokens)
    with monkeypatch.context() as patch:
        patch.setattr(F, "silu", torch.relu)
        check_shortcuts(model)
        edited = model(tokens)
        torch.testing.assert_close(edited, model.double()(tokens).float(), **ROUNDING)
    assert not torch.allclose(edited, stock, atol=0.01)
    check_shortcuts(model)
    assert kernels.can_take(stock)


WIDE_HEADS = SPECK | {"embed_dim": 32, "task": "masked+translation", "precision": "auto"}


@pytest.mark.parametrize("compiler", [True, False])
def test_a_default_run_learns_as_in_float32(corpus, compiler, request):
    flags = WIDE_HEADS | {"train": corpus, "max_update": 20, "dropout": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "library", lambda: None)
        xlm.train(**flags | {"precision": "float32"}, savedir="plain")
    if not compiler:
        request.getfixturevalue("no_compiler")
    xlm.train(**flags, savedir="fast")
    fast, plain = metrics_of("fast")[-1], metrics_of("plain")[-1]
    assert fast["valid/loss"] == pytest.approx(plain["valid/loss"], abs=0.02)


def test_a_default_run_resumes_exactly(corpus):
    flags = WIDE_HEADS | {
        "train": corpus,
        "max_update": 8,
        "dropout": 0.2,
        "attention_dropout": 0.1,
    }
    xlm.train(**flags, savedir="whole")
    xlm.train(**flags, savedir="paused", stop_after=3)
    xlm.train(re_training="paused", device="cpu")
    assert same_weights("whole", "paused")


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="this is the test")
def test_a_cpu_with_only_avx2_passes_these_tests_in_float32():
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    files = ["tests/nn/test_kernels.py", "tests/nn/test_decode_kernel.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", *files]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "this CPU has no bfloat16" in run.stdout
