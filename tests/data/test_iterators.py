import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch

import xlm
from xlm.data.iterators import Mixture, Spans, Stream


@pytest.mark.parametrize("seed", range(25))
def test_windows_serve_every_token_once_a_pass(seed):
    rng = random.Random(seed)
    tokens = np.arange(10, 10 + rng.randrange(1, 400))
    stream = Stream(np.array_split(tokens, rng.randrange(1, 4)))
    shape = {"batch_size": rng.randrange(1, 9), "bptt_len": rng.randrange(1, 40)}
    windows = xlm.BPTTIterator(stream, **shape, seed=seed)
    for _ in range(2):
        rows = [row[row != 1].tolist() for batch in windows for row in batch]
        assert sorted(token for row in rows for token in row[1:]) == tokens.tolist()
        assert all(
            (b - a) % len(tokens) == 1 % len(tokens) for r in rows for a, b in itertools.pairwise(r)
        )


def test_each_pass_is_shuffled_at_a_new_offset():
    windows = xlm.BPTTIterator(range(1000), batch_size=4, bptt_len=50, overlap=0, pad_id=-1)
    starts = [torch.cat(list(windows))[:, 0].tolist() for _ in range(4)]
    assert len({each[0] % 50 for each in starts}) > 2
    assert all(abs(np.diff(each)).min() >= 50 and len({*np.diff(each)}) > 5 for each in starts)


def test_a_batch_depends_on_its_index_alone():
    def make():
        return xlm.BPTTIterator(range(500), batch_size=3, bptt_len=20, seed=4)

    looped = make()
    batches = [*looped, *looped]
    assert torch.equal(make().batch(12), batches[12])
    assert torch.equal(looped.batch(2), batches[2])


@pytest.mark.parametrize("seed", range(25))
def test_buckets_serve_every_pair_once_a_pass(seed):
    rng = random.Random(seed)
    count = rng.randrange(1, 120)
    first, second = ([[n + 2] * rng.randrange(1, 20) for n in range(count)] for _ in "ab")
    size = rng.choice(
        [{"batch_size": rng.randrange(1, 30)}, {"batch_tokens": rng.randrange(1, 300)}]
    )
    buckets = xlm.BucketIterator(first, second, **size, seed=seed)
    for _ in range(2):
        served = []
        for a, b in buckets:
            longest = ((a != 1).sum(1) + (b != 1).sum(1)).max()
            assert len(a) <= size.get("batch_size", count)
            assert len(a) == 1 or len(a) * longest <= size.get("batch_tokens", 10_000)
            served += [(x[x != 1].tolist(), y[y != 1].tolist()) for x, y in zip(a, b, strict=True)]
        assert sorted(served) == list(zip(first, second, strict=True))


def test_buckets_waste_little_on_padding():
    rng = random.Random(0)
    rows = [[5] * rng.randrange(5, 60) for _ in range(5000)]
    batches = [batch for (batch,) in xlm.BucketIterator(rows, batch_tokens=1024)]
    assert sum(map(len, rows)) / sum(batch.numel() for batch in batches) > 0.98


def test_long_records_are_cut_and_not_lost():
    spans = Spans.of([[2, 3, 4, 5, 6], [], [7]]).cut(2)
    assert spans.read(np.arange(len(spans)), 0).tolist() == [[2, 3], [4, 5], [6, 0], [7, 0]]


@pytest.mark.parametrize(("alpha", "ratio"), [(1, 100), (0.5, 10), (0, 1)])
def test_languages_are_sampled_by_share_to_the_alpha(alpha, ratio):
    mixture = Mixture([[400, 4], [50]], alpha, seed=1)
    large, small, other_task = mixture.served(epoch=200, step=0)
    assert len(mixture) == 454
    assert large / small == pytest.approx(ratio, rel=0.02)
    assert other_task == 200 * 50


def test_each_source_cycles_on_its_own_from_any_starting_point():
    mixture, seen = Mixture([[7, 2, 3]], 0.5, seed=3), Counter()
    for epoch in range(4):
        for step in range(len(mixture)):
            source, index = mixture.pick(epoch, step)
            assert index == seen[source]
            assert Mixture([[7, 2, 3]], 0.5, seed=3).pick(epoch, step) == (source, index)
            seen[source] += 1
