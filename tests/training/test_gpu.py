"""The GPU's path. What a CPU can run of it, it does; `pytest -m gpu` runs it on a card."""

import copy
import functools
import itertools
import logging
import shutil
import warnings
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import varlen
from torch.utils.flop_counter import FlopCounterMode

import xlm
from tests.distributed.launching import train_together
from tests.support import (
    SPECK,
    TASKS,
    assert_same_sgd_steps,
    metrics_of,
    randomised,
    same_weights,
    slow,
    state_of,
)
from tests.training.mixed_precision import Overflowing, count_reads_per_update, edit_progress
from xlm.distributed.single import Strategy
from xlm.nn import attention, transformer
from xlm.nn.compile import compile_blocks
from xlm.nn.device import has_bfloat16, peak_rate, pick_device
from xlm.nn.loss import output_loss, turn_into_gradient
from xlm.nn.transformer import TransformerConfig
from xlm.training import throughput
from xlm.training.optim import Optimizer

EVERY_TASK = [*TASKS, "classify", "table"]
STEPS = torch.arange(9).expand(3, 9)
SPANS_AND_MASKS = {
    "padding": {"prefix": torch.tensor([9, 4, 1]), "select": STEPS < 1},
    "prefix": {"prefix": torch.tensor([9, 4, 0])},
    "parts": {"prefix": torch.full([3], 9), "parts": STEPS // torch.tensor([[3], [5], [9]])},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def flags(corpus, labelled):
    def of(task, **more):
        data = labelled if task == "classify" else corpus
        if task == "table":
            from tests.tables.examples import sample

            data, more = sample("tables.jsonl", 40), {"table_rows": 2, "table_layers": 1} | more
        return SPECK | {"task": task, "train": data, "layers": 2, "max_epoch": 2} | more

    return of


def small_transformer(device="cpu"):
    torch.manual_seed(0)
    return randomised(transformer.Transformer(TransformerConfig(50, 32, 24, 2, 2))).to(device)


def states_and_gradients(model, tokens, **arguments):
    states = model(tokens, **arguments).float()
    direction = torch.arange(states.numel(), device=states.device).sin().view_as(states)
    return states, torch.autograd.grad(states, list(model.parameters()), direction)


def assert_near(ours, theirs, share):
    """Norms are compared, since a single number near zero may be all rounding.

    One rounding is 1e-7 of a float32 and 4e-3 of a bfloat16, and two layers make several.
    """
    for a, b in zip([ours[0], *ours[1]], [theirs[0], *theirs[1]], strict=True):
        assert (a - b).norm() <= share * b.norm()


@pytest.mark.parametrize("case", SPANS_AND_MASKS)
def test_spans_give_what_a_mask_does(device, case, monkeypatch):
    def plain(queries, keys, values, bounds, _, longest, __, **options):
        packed = queries, keys, values
        assert (
            bounds.dtype == torch.int32
            and 0 < bounds.diff().min() <= bounds.diff().max() <= longest
        )
        parts = zip(
            *(part.transpose(0, 1).split(bounds.diff().tolist(), 1) for part in packed), strict=True
        )
        return (
            torch.cat([*itertools.starmap(F.scaled_dot_product_attention, parts)], 1)
            .transpose(0, 1)
            .contiguous()
        )

    model, tokens, calls = small_transformer(device), torch.randint(50, (3, 9), device=device), []
    expected = states_and_gradients(model, tokens, **SPANS_AND_MASKS[case])
    monkeypatch.setattr(transformer, "LONGEST_MASKED_ROW", 8)
    kernel = varlen.varlen_attn if device == "cuda" else plain
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a: calls.append(1) or kernel(*a))
    if device == "cpu":
        monkeypatch.setattr(transformer, "can_attend_by_spans", lambda *_: True)
    elif not has_bfloat16(torch.device(device)):
        pytest.skip("flash attention needs an Ampere card or a later one")
    with torch.autocast(device, torch.float16, enabled=device == "cuda"):
        found = states_and_gradients(model, tokens, **SPANS_AND_MASKS[case])
    assert len(calls) >= 2
    assert_near(found, expected, 0.02 if device == "cuda" else 1e-5)


def test_only_long_rows_attend_by_spans(monkeypatch):
    monkeypatch.setattr(transformer, "can_attend_by_spans", lambda *_: True)
    for time, by_spans in [(128, False), (129, True)]:
        positions = torch.arange(time)[None]
        context, _ = small_transformer()._contexts(time, positions, torch.tensor([time, 4]))
        assert (context.mask.spans is not None) == by_spans


def test_torchs_kernel_takes_our_spans_and_is_left_out_where_it_fails():
    queries = torch.empty(3, 2, 9, 16, device="meta", dtype=torch.bfloat16, requires_grad=True)
    mask = attention.attention_mask(torch.tensor([9, 4, 1]), None, None, 9, queries, by_spans=True)
    mixed = attention.attend(queries, queries, queries, mask, 0)
    assert (mask.bias, mixed.shape) == (None, (3, 9, 2, 16))
    assert torch.autograd.grad(mixed.sum(), queries)[0].shape == queries.shape
    assert not attention.span_kernel_works(torch.device("cpu"), torch.bfloat16, 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("vocabulary", "biased"), [(40, False), (43, False), (43, True)])
def test_the_loss_in_16_bits_is_near_the_exact_one(device, dtype, vocabulary, biased):
    torch.manual_seed(0)
    shapes = [(300, 8), (vocabulary, 8), (vocabulary,)][: 2 + biased]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    targets = torch.randint(vocabulary, (300,), device=device)
    with torch.autocast(device, dtype):
        ours = output_loss(*inputs[:2], targets, 0, *inputs[2:]).total
    exact = F.cross_entropy(F.linear(*inputs), targets, reduction="sum")
    assert_near(*((total, torch.autograd.grad(total, inputs)) for total in (ours, exact)), 0.02)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("task", ["causal", *slow(*EVERY_TASK[1:])])
def test_16_bits_learn_as_32_do(device, flags, task, precision):
    if (device, precision) == ("cuda", "bfloat16") and not has_bfloat16(torch.device(device)):
        pytest.skip("this card has no bfloat16")
    settings = flags(task, dropout=0, max_update=10, batch_tokens=256, show_samples=0)
    xlm.train(**settings, savedir="exact")
    xlm.train(**settings | {"device": device, "precision": precision})
    ours, exact = metrics_of("checkpoints")[-1], metrics_of("exact")[-1]
    # bfloat16 rounds a loss of about 6 by up to 0.02, and ten updates lower it by far more.
    assert ours["valid/loss"] == pytest.approx(exact["valid/loss"], abs=0.05)
    state = state_of("checkpoints")
    moments = [m for part in state["optimizer"] for each in part.values() for m in each.values()]
    assert all(
        t.is_cpu and t.dtype == torch.float32 for t in [*state["weights"].values(), *moments]
    )


def loss_scale(folder="checkpoints"):
    return state_of(folder)["progress"]["loss_scale"]


def test_float16_finds_its_scale_and_resumes_with_it(device, train, caplog):
    train(precision="float16", max_update=30, device=device, batch_tokens=128, stop_after=1)
    edit_progress("checkpoints", loss_scale=2.0**34)
    shutil.copytree("checkpoints", "start")
    shutil.copytree("checkpoints", "whole")
    xlm.train(re_training="whole", device=device)

    xlm.train(re_training="checkpoints", device=device, stop_after=6)
    assert loss_scale() == 2**29  # each of five updates has overflowed, and halved it
    assert same_weights("start", "checkpoints")
    xlm.train(re_training="checkpoints", device=device)
    assert 2**10 < loss_scale() < 2**24
    assert not same_weights("start", "checkpoints")
    assert "Skipped" not in caplog.text
    if device == "cpu":  # a GPU adds in no fixed order
        assert same_weights("whole", "checkpoints")
        assert loss_scale("whole") == loss_scale()


def test_the_scale_doubles_after_1000_steady_updates_also_across_a_pause(device, train):
    train(precision="float16", max_update=30, device=device, batch_tokens=128, stop_after=1)
    edit_progress("checkpoints", loss_scale=4.0, steady=997)
    xlm.train(re_training="checkpoints", device=device, stop_after=3)
    assert loss_scale() == 4
    xlm.train(re_training="checkpoints", device=device, stop_after=4)
    assert loss_scale() == 8


def test_a_run_that_overflows_at_any_scale_ends_as_diverged(device, train):
    flags = {"precision": "float16", "device": device, "batch_tokens": 128, "max_update": 100}
    with pytest.raises(xlm.TrainingError, match=r"keep being skipped.*--precision float32"):
        train(**flags, task=Overflowing)
    assert all(weight.isfinite().all() for weight in state_of("checkpoints")["weights"].values())


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("task", TASKS)
def test_an_update_reads_its_results_once(flags, task, precision):
    """On a GPU, each read waits for the device."""
    trainer = xlm.Trainer(**flags(task, precision=precision, micro_batch_size=5, stop_after=3))
    reads = count_reads_per_update(trainer)
    trainer.fit()
    assert reads == [1, 1, 1]


@pytest.mark.parametrize("task", EVERY_TASK)
def test_computing_a_gradient_never_reads_the_device(flags, task):
    """A meta tensor has no values, so reading one, or mixing it with the CPU's, fails."""
    trainer = xlm.Trainer(**flags(task, layers=1, micro_batch_size=12))
    trainer.close()
    updates_by_objective = {}
    for update in range(trainer.loader.epoch_length):
        trainer.progress.update = update
        its_task, batches = trainer.loader.next_batches()
        for batch in batches:
            updates_by_objective[batch.name.split("/")[0]] = (its_task, [batch])
    assert len(updates_by_objective) == (3 if task == "translation" else 1)

    class BackwardIsDoneError(Exception):
        pass

    class OnMeta(Strategy):
        def gradients(self):
            raise BackwardIsDoneError

    trainer.progress.update = 0
    trainer.strategy = OnMeta(trainer.network, torch.device("meta"))
    for its_task, batches in updates_by_objective.values():
        with pytest.raises(BackwardIsDoneError):
            trainer.train_step(its_task, batches, 1.0)
    assert all(parameter.grad.is_meta for parameter in trainer.strategy.parameters)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_loss_keeps_its_types_under_a_gpus_autocast(dtype):
    """It widens operations that a CPU's does not. Fake tensors need no card."""
    with ExitStack() as stack:
        stack.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        stack.callback(torch.set_autocast_enabled, "cuda", False)
        torch.set_autocast_dtype("cuda", dtype)
        torch.set_autocast_enabled("cuda", True)
        stack.enter_context(FakeTensorMode())
        logits = torch.empty(5, 43, dtype=dtype, device="cuda")
        picked = turn_into_gradient(logits, torch.zeros(5, 1, dtype=torch.long, device="cuda"))
    assert (logits.dtype, picked.dtype) == (dtype, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize("task", EVERY_TASK)
def test_an_update_waits_for_the_gpu_once(flags, task, precision):
    settings = flags(task, device="cuda", micro_batch_size=5, batch_tokens=256, stop_after=6)
    trainer = xlm.Trainer(**settings | {"precision": precision})
    train_step = trainer.train_step
    waits = []

    def counting_waits(*arguments):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = train_step(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        messages = [str(warning.message) for warning in caught]
        waits.append(sum("called a synchronizing" in message for message in messages))
        return result

    trainer.train_step = counting_waits
    trainer.fit()
    assert waits[2:] == [1, 1, 1, 1]  # the first two updates fill caches


@pytest.mark.parametrize("task", TASKS)
def test_an_update_that_does_not_fit_is_split(flags, task, monkeypatch, caplog):
    settings = flags(task, dropout=0, max_update=4, contrastive=0, show_samples=0, optimizer="sgd")
    xlm.train(**settings, savedir="roomy")
    hidden = xlm.Task.hidden

    def overflow(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def cramped(self, batch, *arguments, **keywords):
        """Fails late in the backward pass, when some gradients are there already."""
        states = hidden(self, batch, *arguments, **keywords)
        if states.requires_grad and batch.tokens.numel() > 150:
            states.register_hook(overflow)
        return states

    monkeypatch.setattr(xlm.Task, "hidden", cramped)
    xlm.train(**settings)
    assert 2 <= caplog.text.count("split into micro-batches") <= 3
    assert_same_sgd_steps("checkpoints", "roomy")


def test_a_row_that_does_not_fit_names_the_way_out(train, monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Strategy, "forward", overflow)
    with pytest.raises(xlm.TrainingError, match=r"out of memory.*--checkpoint-activations"):
        train()


def test_out_of_memory_in_generating_names_the_way_out(models, cli, monkeypatch):
    monkeypatch.setattr(xlm.CausalLM, "respond", lambda *_, **__: torch.empty(2**60))
    status, _, message = cli("generate", "--checkpoint", models["causal"].path, "--prompt", "The")
    assert status == 2 and "out of memory" in message and "--batch-size" in message


@pytest.mark.gpu
def test_a_run_fits_itself_to_a_small_card(train, caplog):
    torch.cuda.empty_cache()
    whole = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 4e8) / whole)
    try:
        train(device="cuda", hidden_dim=2**13, layers=12, batch_tokens=2048)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "split into micro-batches" in caplog.text
    assert state_of("checkpoints")["epoch"] == 1


def test_the_next_batches_are_built_before_the_device_is_read(train, monkeypatch):
    events = []

    def record(owner, name):
        method = getattr(owner, name)

        def recording(*arguments):
            events.append(name)
            return method(*arguments)

        monkeypatch.setattr(owner, name, recording)

    record(xlm.CausalLM, "batches")
    record(Strategy, "reduce")  # which gets the numbers that were read
    record(Optimizer, "step")
    train(stop_after=2)
    assert events[-6:] == ["batches", "reduce", "step"] * 2


@pytest.fixture
def graphs(device, monkeypatch):
    """Those that torch.compile makes. A CPU only traces them, since its compiler is slow."""
    made, compiling = [], torch.compile

    def backend(graph, inputs):
        made.append(graph)
        return torch._dynamo.lookup_backend("inductor" if device == "cuda" else "aot_eager")(
            graph, inputs
        )

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(compiling, backend=backend))
    return made


@pytest.mark.slow
def test_a_compiled_block_computes_the_same(device, graphs):
    plain, tokens = small_transformer(device), torch.randint(50, (3, 9), device=device)
    compiled = copy.deepcopy(plain)
    compile_blocks(compiled)
    assert_near(*(states_and_gradients(model, tokens) for model in (compiled, plain)), 1e-4)
    assert len(graphs) == 1


@pytest.mark.slow
def test_compiling_keeps_a_changed_block(device, graphs):
    class Doubled(transformer.Block):
        def forward(self, x, context):
            return 2 * super().forward(x, context)

    plain = small_transformer(device)
    plain.blocks[0].__class__ = Doubled
    compiled = copy.deepcopy(plain)
    compile_blocks(compiled)
    tokens = torch.randint(50, (3, 9), device=device)
    assert_near(states_and_gradients(compiled, tokens), states_and_gradients(plain, tokens), 1e-4)
    assert graphs


@pytest.mark.slow
def test_compiling_is_not_repeated_for_each_shape(device, flags, graphs, monkeypatch):
    shapes, hidden = set(), xlm.Task.hidden

    def recording(task, batch, **keywords):
        shapes.add(batch.tokens.shape)
        return hidden(task, batch, **keywords)

    monkeypatch.setattr(xlm.Task, "hidden", recording)
    settings = flags("translation", device=device, translate_share=1, max_epoch=1)
    xlm.train(**settings, compile=True)
    assert len(shapes) > 10
    assert len(graphs) == 2  # the last block skips what has no target
    xlm.train(**settings, savedir="plain")
    assert state_of("checkpoints")["weights"].keys() == state_of("plain")["weights"].keys()
    assert state_of("checkpoints")["best_loss"] == pytest.approx(
        state_of("plain")["best_loss"], abs=0.1
    )


@pytest.mark.slow
def test_a_failed_compilation_names_the_way_out(train, monkeypatch):
    def broken(*_):
        raise RuntimeError("no compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=broken))
    with pytest.raises(xlm.TrainingError, match=r"--compile failed.*no compiler.*--no-compile"):
        train(compile=True)
    xlm.train(re_training="checkpoints", compile=False, device="cpu")
    assert state_of("checkpoints")["epoch"] == 1


@pytest.mark.parametrize("kind", [xlm.CausalLM, xlm.MaskedLM])
def test_the_operations_are_those_that_torch_counts(tokenizer, kind):
    task = kind(tokenizer, embed_dim=32, hidden_dim=96, heads=2, layers=3)
    (batch,) = task.batches([torch.randint(6, 300, (4, 16))], ["und"], None)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        task.losses(batch)[batch.name].total.backward()
    seen = batch.tokens.size(1) / (2 if kind is xlm.CausalLM else 1)
    attending = 12 * 3 * 32 * seen * batch.tokens.numel()  # which torch does not count on a CPU
    ours = throughput.operations(task.transformer.config, batch, tokenizer.pad_id)
    assert ours == pytest.approx(counter.get_total_flops() + attending, rel=5e-3)


@pytest.mark.parametrize(
    ("card", "rate"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-40GB", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_cards_peak_is_known_or_not_guessed(card, rate):
    assert peak_rate(card) == rate


def test_memory_and_utilisation_are_logged(device, train, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "xlm")
    if device == "cpu":
        monkeypatch.setattr(throughput.Throughput, "peak_gigabytes", lambda _: 1.5)
        monkeypatch.setattr(throughput.Throughput, "least_seconds", lambda *_: 1e-4)
    else:
        monkeypatch.setattr(throughput, "peak_rate", lambda _: 1e11)
    train(device=device, precision="float16" if device == "cuda" else "float32")
    (row,) = metrics_of("checkpoints")
    assert row["train/peak_gigabytes"] > 0 < row["train/flop_utilisation"] < 1
    assert " GB, MFU " in caplog.text


def test_mps_is_taken_where_it_exists(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(xlm.OptionError, match="--device mps needs an Apple GPU"):
        pick_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pick_device("mps", require_gpu=True).type == "mps"


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
def test_a_gpu_answers_as_a_cpu_does(models, task):
    prompt = {"causal": "The old", "masked": "The <mask> woman", "translation": "The dog sleeps."}[
        task
    ]
    on_gpu = xlm.load(models[task].path, device="cuda")
    assert on_gpu.generate(prompt, temperature=0) == models[task].generate(prompt, temperature=0)
    assert on_gpu.embed(prompt) == pytest.approx(models[task].embed(prompt), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize("shard", [False, True])
def test_two_gpus_learn_as_one_does(flags, shard):
    settings = flags("translation", device="cuda", dropout=0, compile=True)
    train_together(2, [settings | {"shard": shard, "savedir": "two"}])
    xlm.train(**settings)
    assert state_of("two")["best_loss"] == pytest.approx(
        state_of("checkpoints")["best_loss"], abs=0.05
    )
