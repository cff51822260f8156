from collections import Counter
from pathlib import Path

import pytest

import xlm
from tests.backtranslation.cipher import english, lines, pairs_of
from tests.backtranslation.runs import assert_tagged, batches_of, prepared, trained_names
from tests.support import SPECK, metrics_of, same_weights, write

FLAGS = {"task": "translation", "best_metric": "loss", "calibrate": False, "finetune_share": 0}


@pytest.fixture
def data():
    real = list(dict.fromkeys(english(100, seed=1)))
    written = [text for text in english(900, seed=2) if text not in real]
    return {"train": pairs_of("real.tsv", real), "synthetic": pairs_of("written.tsv", written)}


@pytest.mark.parametrize("share", [0.5, 0.7])
def test_synthetic_pairs_are_tagged_go_one_way_and_are_balanced(data, share):
    tokenizer, batches = batches_of(
        **FLAGS, **data, max_epoch=1, synthetic_share=share, contrastive=0
    )
    counts = Counter(batch.name for batch in batches)
    assert [name for name in counts if "synthetic" in name] == ["synthetic/en-xx"]
    assert counts["synthetic/en-xx"] / len(batches) == pytest.approx(share, abs=0.03)
    assert_tagged(batches, tokenizer, "synthetic")
    assert metrics_of("checkpoints")[-1]["train/synthetic/en-xx/passes"] == 1


def test_validation_is_the_same_with_them_and_they_do_not_leak_it(data):
    without = prepared(**FLAGS, train=data["train"], savedir="a").data
    held_out = list(without.valid.pair_texts("en", "xx"))
    _, held_out_target = held_out[0]
    rows = Path("written.tsv").read_text()
    write("written.tsv", rows + f"machine\t{held_out_target}\n")

    with_synthetic = prepared(**FLAGS, **data, savedir="b").data
    assert list(with_synthetic.valid.pair_texts("en", "xx")) == held_out
    assert with_synthetic.synthetic.rows("xx") == rows.count("\n")


def test_swapped_columns_are_refused(data):
    with pytest.raises(xlm.DataError, match="seem swapped"):
        prepared(**FLAGS, train=data["train"], synthetic="xx,en=written.tsv")


def test_a_run_can_end_on_the_real_pairs_and_counts_its_passes_so(data):
    def which_are_synthetic(**more):
        flags = FLAGS | data | {"max_epoch": 1, "contrastive": 0, "translate_share": 1}
        _, batches = batches_of(**flags | more)
        return [batch.name == "synthetic/en-xx" for batch in batches]

    mixed = which_are_synthetic(savedir="mixed")
    with_ending = which_are_synthetic(finetune_share=0.5)
    half = (len(mixed) + 1) // 2
    assert with_ending[:half] == mixed[:half]
    assert any(mixed[half:])
    assert with_ending[half:] == [False] * len(mixed[half:])
    passes = metrics_of("checkpoints")[-1]["train/synthetic/en-xx/passes"]
    assert passes == pytest.approx(sum(with_ending) / sum(mixed), abs=1e-3)  # the log rounds


@pytest.mark.parametrize("share", [0, 0.5])
def test_resuming_is_exact_and_needs_no_flag(data, share):
    flags = SPECK | FLAGS | data | {"max_update": 12, "finetune_share": share}
    xlm.train(**flags, savedir="whole")
    xlm.train(**flags, stop_after=6)
    xlm.train(re_training="checkpoints", device="cpu", stop_after=8)
    xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("whole", "checkpoints")
    assert metrics_of("whole") == metrics_of("checkpoints")


def test_they_cannot_join_a_run_that_has_no_tag(data):
    xlm.train(**SPECK | FLAGS, train=data["train"], max_update=1)
    with pytest.raises(xlm.OptionError, match="new one with --init"):
        xlm.train(re_training="checkpoints", synthetic=data["synthetic"], max_update=2)
    xlm.train(**FLAGS | data, init="checkpoints", savedir="new", max_update=9, device="cpu")
    assert "synthetic/en-xx" in trained_names("new")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"task": "masked"}, "is for --task translation"),
        ({"train": None}, "needs real pairs"),
        ({"synthetic": "en,fr=written.tsv"}, "has no such pairs"),
        ({"synthetic": "xx=plain.txt"}, "name two languages"),
        ({"directions": "xx-en"}, "--directions leaves out"),
        ({"synthetic": None, "finetune_share": 0.3}, "--finetune-share needs"),
    ],
)
def test_what_cannot_work_is_refused_by_name(data, flags, message):
    lines("plain.txt", english(5, seed=1))
    with pytest.raises(xlm.XLMError, match=message):
        xlm.train(**SPECK | FLAGS | data | flags)
