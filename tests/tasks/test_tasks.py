import math
import random

import pytest
import torch

import xlm
from tests.support import SPECK, TASKS, metrics_of, randomised, write
from xlm.config import GenerateOptions
from xlm.tasks.batch import Request
from xlm.tasks.masked import Masker

A, B = torch.tensor([[300, 301, 302], [303, 1, 1]]), torch.tensor([[310, 1], [311, 312]])


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def make(task, tokenizer, **flags):
    return randomised(xlm.get_model(task)(tokenizer, **SPECK | {"dropout": 0} | flags))


def test_masking_is_80_10_10_and_spares_control_tokens(tokenizer):
    tokenizer = tokenizer.with_controls(["<2de>"])
    controls = torch.tensor(list(tokenizer.controls.values()))
    tokens = torch.randint(len(tokenizer), (500, 400), generator=rng())
    inputs, targets = Masker(tokenizer)(tokens, 0.3, rng())
    chosen = targets != -100
    assert not torch.isin(tokens[chosen], controls).any()
    assert torch.equal(targets[chosen], tokens[chosen])
    assert torch.equal(inputs[~chosen], tokens[~chosen])
    assert chosen.sum() / (~torch.isin(tokens, controls)).sum() == pytest.approx(0.3, abs=0.005)
    masked, kept = inputs[chosen] == tokenizer.mask_id, inputs[chosen] == tokens[chosen]
    assert (masked.float().mean(), kept.float().mean()) == pytest.approx((0.8, 0.1), abs=0.005)
    assert not torch.isin(inputs[chosen][~masked], controls).any()


@pytest.mark.parametrize(
    ("rate", "after_a_mask"), [(0.1, 0.1), (0.3, 0.15), (0.4, 0.15), (0.5, 0.15), (0.8, 0.75)]
)
def test_spread_masks_keep_their_rate_and_seldom_touch(tokenizer, rate, after_a_mask):
    tokens = torch.tensor([[300, 301, 302, tokenizer.eos_id, 303, 304, 305, 306]] * 40_000)
    chosen = Masker(tokenizer)(tokens, rate, rng(), spread=True)[1] != -100
    by_position = chosen.float().mean(0).tolist()
    assert by_position == pytest.approx([rate] * 3 + [0] + [rate] * 4, abs=0.01)
    assert chosen[:, 5:][chosen[:, 4:-1]].float().mean() == pytest.approx(after_a_mask, abs=0.01)


def test_spreading_changes_only_training_and_always_leaves_a_target(tokenizer):
    tokens = torch.full((20, 50), 300)
    spread, plain = (make("masked", tokenizer, spread_masks=on) for on in (True, False))
    assert not torch.equal(*(task.train().mask(tokens, rng())[1] for task in (spread, plain)))
    assert torch.equal(*(task.eval().mask(tokens, rng())[1] for task in (spread, plain)))
    assert all(spread.train().mask(tokens[:1, :1], rng(seed))[1] == 300 for seed in range(20))


def test_rdrop_pulls_on_two_readings_of_a_pair_and_counts_its_targets_once(tokenizer):
    def trained(weight, dropout):
        torch.manual_seed(0)
        flags = {"languages": ["en", "de"], "rdrop_weight": weight, "dropout": 0.3}
        task = make("translation", tokenizer, **flags).train()
        task.transformer.set_dropout(dropout)
        (loss,) = task.losses(task.pair_batch(A, B, ("en", "de"))).values()
        loss.total.backward()
        return loss, task.transformer.output_weight.grad

    # Without dropout, the two readings agree already.
    (once, plain), (twice, agreed) = trained(0, dropout=0), trained(3, dropout=0)
    assert once.count == twice.count == 5
    torch.testing.assert_close((twice.total, twice.logged), (once.total, once.logged))
    torch.testing.assert_close(agreed, plain, atol=1e-4, rtol=1e-3)

    weak, strong = (trained(weight, dropout=0.3)[1] for weight in (1, 3))
    assert (strong - weak).norm() > 0.1 * weak.norm()


def test_rdrop_is_only_for_training_with_dropout(tokenizer):
    def weight(dropout, training):
        flags = {"languages": ["en", "de"], "rdrop_weight": 2, "dropout": dropout}
        task = make("translation", tokenizer, **flags).train(training)
        return task.pair_batch(A, B, ("en", "de")).rdrop_weight

    assert [weight(0.1, True), weight(0.1, False), weight(0, True)] == [2, 0, 0]


def test_tlm_does_not_spread_its_masks(tokenizer):
    flags, tokens = {"languages": ["en", "de"]}, torch.full((20, 50), 300)
    tasks = (make("translation", tokenizer, spread_masks=on, **flags) for on in (True, False))
    assert torch.equal(*(task.train().mask(tokens, rng())[1] for task in tasks))


def test_validation_masks_15_percent_whatever_the_training_rate(tokenizer):
    task, tokens = make("masked", tokenizer, mask_rate=0.5), torch.full((100, 200), 300)
    for mode, rate in ((task.train, 0.5), (task.eval, 0.15)):
        (batch,) = mode().batches([tokens], ["und"], rng())
        assert (batch.targets != -100).float().mean() == pytest.approx(rate, abs=0.01)


def test_masked_sees_both_ways_and_causal_does_not(tokenizer):
    tokens, changed = torch.tensor([[300, 301, 302]]), torch.tensor([[300, 301, 303]])
    masked, causal = make("masked", tokenizer), make("causal", tokenizer)
    assert not torch.allclose(masked(tokens)[0, 0], masked(changed)[0, 0])
    assert torch.equal(causal(tokens)[0, :2], causal(changed)[0, :2])


def test_translating_predicts_only_the_target(tokenizer):
    task = make(
        "translation", tokenizer, languages=["en", "de"], translate_share=1, directions="en-de"
    )
    (batch,) = task.batches([A, B], ["en", "de"], rng())
    tag = task.tokenizer.controls["<2de>"]
    assert batch.name == "translation/en-de"
    assert batch.tokens.tolist() == [[300, 301, 302, tag, 310], [303, tag, 311, 312, 3]]
    assert batch.targets.tolist() == [[-100, -100, -100, 310, 3], [-100, 311, 312, 3, -100]]
    assert batch.prefix.tolist() == [4, 2]
    assert batch.positions is None


@pytest.mark.parametrize(
    ("start", "positions"),
    [(9, [[0, 1, 2, 9, 10], [0, 9, 10, 11, 12]]), (2, [[0, 1, 2, 3, 4], [0, 2, 3, 4, 5]])],
)
def test_targets_begin_at_one_position_unless_the_source_reaches_it(tokenizer, start, positions):
    task = make("translation", tokenizer, target_position=start).eval()
    forward, _, tlm = task.batches([A, B], ["src", "tgt"], rng())
    assert forward.positions.tolist() == positions
    assert tlm.positions is None


@pytest.mark.parametrize("beam", [1, 3])
@torch.no_grad()
def test_decoding_uses_the_positions_of_training(tokenizer, beam, monkeypatch):
    task = make("translation", tokenizer, target_position=512, directions="src-tgt").eval()
    source, written = "The dog sleeps.", []
    monkeypatch.setattr(xlm.Tokenizer, "decode", lambda _, ids: written.append(list(ids)) or "")
    options = GenerateOptions(beam=beam, min_new_tokens=6, max_new_tokens=6, as_is=True)
    ((output,),) = task.translate([Request(source, 0)], options)
    sides = [torch.tensor([ids]) for ids in (tokenizer.encode(source), written[0])]
    batch = task.batches(sides, ["src", "tgt"], rng())[0]
    batch.targets[0, -1] = -100  # the limit came before an <eos>
    loss = task.losses(batch)[batch.name].total.item()
    assert output.details["log_probability"] == pytest.approx(-loss, abs=1e-3)


def test_tlm_joins_in_either_order_and_masks_both_sides(tokenizer):
    task = make("translation", tokenizer, translate_share=0)
    rows, hidden = set(), set()
    for seed in range(30):
        (batch,) = task.batches([A, B], ["src", "tgt"], rng(seed))
        rows.add(tuple(torch.where(batch.targets < 0, batch.tokens, batch.targets)[0].tolist()))
        hidden.update(batch.targets[0].tolist())
        assert batch.prefix.tolist() == [6, 5]
    assert rows == {(300, 301, 302, 3, 310, 3), (310, 3, 300, 301, 302, 3)}
    assert hidden == {-100, 300, 301, 302, 310}


def test_language_embeddings_restart_positions(tokenizer):
    task = make("translation", tokenizer, lang_embed=True).eval()
    forward, _, tlm = task.batches([A, B], ["src", "tgt"], rng(3))
    assert forward.positions[0].tolist() == [0, 1, 2, 0, 1]
    assert forward.segments[0].tolist() == [0, 0, 0, 1, 1]
    assert (tlm.positions[0].tolist(), tlm.segments[0].tolist()) in [
        ([0, 1, 2, 3, 0, 1], [0, 0, 0, 0, 1, 1]),
        ([0, 1, 0, 1, 2, 3], [1, 1, 0, 0, 0, 0]),
    ]
    task.losses(tlm)["tlm/src-tgt"].total.backward()
    assert task.transformer.segment_embedding.weight.grad.abs().sum(1).min() > 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [0.4, 0.3, 0.3]),
        ({"reverse_share": 0.25}, [0.4, 0.45, 0.15]),
        ({"reverse_share": 0.25, "directions": "tgt-src,src-tgt"}, [0.4, 0.15, 0.45]),
        ({"reverse_share": 0.25, "directions": "tgt-src"}, [0.4, 0, 0.6]),
    ],
    ids=str,
)
def test_the_shares_divide_the_batches(tokenizer, flags, expected):
    task = make("translation", tokenizer, translate_share=0.6, **flags)
    names = [task.batches([A, B], ["src", "tgt"], rng(seed))[0].name for seed in range(1000)]
    shares = [
        names.count(n) / 1000 for n in ("tlm/src-tgt", "translation/src-tgt", "translation/tgt-src")
    ]
    assert shares == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("bfloat16", [False, True])
def test_one_token_batches_are_finite(tokenizer, task, bfloat16):
    model = make(task, tokenizer)
    for seed in range(20):
        token = 300 if seed % 4 else tokenizer.unk_id  # <unk> leaves nothing to mask
        sides = (
            [torch.tensor([[token]])] * 2
            if task == "translation"
            else [torch.tensor([[3, token], [1, 1]])]
        )
        with torch.autocast("cpu", enabled=bfloat16):
            loss = model.loss(*sides, rng=rng(seed))
        loss.backward()
        assert loss > 0 or token == tokenizer.unk_id
        assert loss.isfinite()
        assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("task", TASKS)
def test_random_text_cannot_be_predicted(train, task):
    pick = random.Random(0)

    def noise(name, count):
        sides = (" ".join(pick.choices("abcdefghijklmnop", k=40)) for _ in range(2 * count))
        return write(name, "".join(f"{a}\t{b}\n" for a, b in zip(sides, sides, strict=True)))

    train(
        task=task,
        tokenizer="word",
        train=noise("a.tsv", 600),
        valid=noise("b.tsv", 60),
        max_epoch=2,
    )
    scores = metrics_of("checkpoints")[-1]
    # A tenth of the masked targets are left in sight, and <eos> is easy: hence the margin.
    losses = [scores[name] for name in scores if name.startswith("valid/") and "loss" in name]
    assert all(0.9 * math.log(16) < loss < 1.15 * math.log(16) for loss in losses)


@pytest.mark.parametrize("task", TASKS)
def test_a_hand_written_loop_learns(tokenizer, pairs, task):
    torch.manual_seed(0)
    model = xlm.get_model(task)(tokenizer, embed_dim=16, hidden_dim=24, layers=1, heads=2)
    english, german = ([tokenizer.encode(pair[side]) for pair in pairs] for side in (0, 1))
    if task == "translation":
        batches = list(xlm.BucketIterator(english, german, batch_size=8))
    else:
        stream = [token for ids in english for token in ids]
        batches = [(w,) for w in xlm.BPTTIterator(stream, batch_size=8, bptt_len=16)]
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.02), []
    for sides in batches * 2:
        losses.append(model.loss(*sides))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert sum(losses[-5:]) < 0.85 * sum(losses[:5])
