"""What only a GPU would show, by CPU autocast, fake tensors and mocks."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import xlm
from xlm.nn import attention
from xlm.nn.device import pick_device, pick_precision, training_on
from xlm.nn.loss import output_loss


def test_the_output_layers_gradient_does_not_overflow_in_float16():
    hidden, targets = torch.full((1024, 8), 120.0), torch.zeros(1024, dtype=torch.long)
    grads = []
    for precision in (torch.autocast("cpu", torch.float16), nullcontext()):
        weight = torch.zeros(16, 8, requires_grad=True)
        with precision:
            output_loss(hidden, weight, targets).total.backward()
        grads.append(weight.grad)
    assert grads[1].abs().max() > torch.finfo(torch.float16).max
    torch.testing.assert_close(*grads, rtol=5e-3, atol=0)


def test_attention_within_spans_keeps_to_flash_and_is_probed_on_long_rows(monkeypatch):
    calls = []

    def kernel(queries, keys, values, bounds, same, longest, also, *, num_splits=None):
        calls.append((longest, num_splits))
        return values

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    assert not attention.span_kernel_works.__wrapped__(torch.device("cpu"), torch.float32, 8)
    assert [(longest > 128, splits) for longest, splits in calls] == [(True, 1)]


@pytest.mark.parametrize(
    ("dtype", "masked", "generation", "shared"),
    [
        (torch.bfloat16, False, 8, True),
        (torch.bfloat16, True, 8, False),
        (torch.float32, False, 8, False),
        (torch.float16, False, 7, False),
    ],
)
def test_keys_are_repeated_where_no_kernel_shares_them(
    monkeypatch, dtype, masked, generation, shared
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 5))
    with FakeTensorMode():
        queries = torch.empty(1, 4, 5, 8, dtype=dtype, device="cuda")
    mask = attention.AttentionMask(torch.zeros(1) if masked else None)
    assert attention.has_grouped_kernel(queries, mask) == shared


def test_repeated_keys_and_the_layout_for_mps_give_the_same_attention(monkeypatch):
    inputs = [torch.randn(2, 5, heads, 8).transpose(1, 2) for heads in (4, 2, 2)]
    mask = attention.AttentionMask(causal=True)
    expected = attention.attend(*inputs, mask, 0)

    def kernel(*parts, enable_gqa, real=F.scaled_dot_product_attention):
        assert not enable_gqa and all(part.is_contiguous() for part in parts[:3])
        return real(*parts)

    monkeypatch.setattr(F, "scaled_dot_product_attention", kernel)
    monkeypatch.setattr(attention, "has_grouped_kernel", lambda *_: False)
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    torch.testing.assert_close(attention.attend(*inputs, mask, 0), expected)


@pytest.fixture
def card(monkeypatch):
    def install(capability, built=("sm_75", "sm_80", "sm_86", "sm_90a", "compute_100")):
        for name, value in {
            "is_available": True, "device_count": 1, "get_device_name": "card",
            "device": nullcontext(), "get_device_capability": capability, "get_arch_list": built,
        }.items():  # fmt: skip
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    return install


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (12, 0)])
def test_a_card_with_kernels_is_used(card, capability):
    card(capability)
    assert pick_device().type == "cuda"


@pytest.mark.parametrize("capability", [(6, 0), (7, 0)], ids=["P100", "V100"])
def test_a_card_without_kernels_is_passed_over_or_refused(card, capability):
    card(capability)
    with pytest.warns(xlm.XLMWarning, match="no kernels"):
        assert pick_device().type == "cpu"
    with pytest.raises(xlm.OptionError, match="no kernels"):
        pick_device("cuda")


def test_bfloat16_is_checked_on_the_card_that_is_asked_for(monkeypatch):
    current = [torch.device("cuda:0")]

    @contextmanager
    def made_current(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", made_current)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current[-1].index == 0)
    assert pick_precision("auto", torch.device("cuda:0")) == torch.bfloat16
    assert pick_precision("auto", torch.device("cuda:1")) == torch.float16
    with pytest.raises(xlm.OptionError, match="no bfloat16"):
        pick_precision("bfloat16", torch.device("cuda:1"))


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 5.56 GB, max allowed: 6.80 GB).",
        "Invalid buffer size: 19.45 GB",
    ],
)
def test_an_update_is_split_after_either_error_of_mps(train, monkeypatch, caplog, message):
    hidden = xlm.Task.hidden

    def cramped(task, batch, **arguments):
        if task.training and len(batch.tokens) > 8:
            raise RuntimeError(message)
        return hidden(task, batch, **arguments)

    monkeypatch.setattr(xlm.Task, "hidden", cramped)
    train(max_update=1)
    assert "split into micro-batches" in caplog.text


def test_the_users_own_float32_precision_stays(card):
    card((8, 0))
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with training_on(torch.device("cuda")):
            assert matmul.fp32_precision == "tf32"
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
