"""Cost grows with the job, in languages, files and beam width. These count work, not seconds."""

import resource
from pathlib import Path

import pytest
import torch

import xlm
from tests.support import metrics_of, write
from xlm.data.languages import Languages
from xlm.nn.kv_cache import KVCache
from xlm.training.run_dir import summary_of


def multi_way(count, rows=6):
    names = [f"x{n}" for n in range(count)]
    lines = ("\t".join(f"Row {row} in {name}." for name in names) for row in range(rows))
    return ",".join(names) + "=" + write("multi.tsv", "\n".join(lines))


def test_guessing_a_language_copies_no_counts():
    languages = Languages(tuple(f"x{n}" for n in range(100)), counts=torch.ones(100, 70_000).long())
    languages.counts[42, 7] = 999
    languages.guess([1])
    with torch.profiler.profile(profile_memory=True) as profile:
        assert languages.guess([7, 8]) == "x42"
    assert max(event.cpu_memory_usage for event in profile.events()) < 70_000


def test_a_multi_way_corpus_is_validated_on_few_pairs(train, caplog, cli, monkeypatch):
    data, best = multi_way(14), "translation/x3-x9/loss"
    with caplog.at_level("INFO"):
        train(task="translation", train=data, valid=data, max_update=1, best_metric=best)
    pairs = [name.split("/")[2] for name in metrics_of("checkpoints")[-1] if name.endswith("/gain")]
    assert len(pairs) <= 2 * 14 and "x3-x9" in pairs
    assert {side for pair in pairs for side in pair.split("-")} == {f"x{n}" for n in range(14)}
    assert max(map(len, caplog.messages)) < 1500
    monkeypatch.setattr("xlm.report.page.MOST_FIGURES", 1)
    assert cli("report", "checkpoints")[0] == 0
    page = Path("checkpoints/report.html").read_text()
    assert page.count("<figure>") <= 6 and "Only the first 1 are drawn" in page


def test_too_many_pairs_are_refused(train, monkeypatch):
    monkeypatch.setattr("xlm.tasks.translation.MOST_PAIRS", 5)
    with pytest.raises(xlm.DataError, match="6 language pairs, and a run takes 5"):
        train(task="translation", train=multi_way(4))


@pytest.fixture
def few_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(list(Path("/dev/fd").iterdir()))
    yield lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 25, limits[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("buffer", [1, 1 << 17], ids=["mapped", "small"])
def test_more_languages_than_open_files(train, few_files, monkeypatch, buffer):
    monkeypatch.setattr("xlm.data.arrays.BUFFER_BYTES", buffer)
    data = multi_way(60)
    few_files()
    assert len(train(train=data, max_update=1, valid_pairs=0).languages) == 60


def test_too_many_aligned_files_name_the_limit(train, few_files, monkeypatch):
    # A file that fits in one chunk does not stay open.
    monkeypatch.setattr("xlm.data.files.CHUNK_CHARACTERS", 12)
    names = [f"x{n}" for n in range(60)]
    data = ",".join(names) + "=" + ",".join(write(name, "Some text.\n" * 3) for name in names)
    few_files()
    with pytest.raises(xlm.DataError, match="ulimit -n"):
        train(train=data)


def test_many_small_files_make_few_notes(cli):
    for n in range(300):
        write(f"parts/{n}.tsv", f"Part {n // 2}\nen\tde\nGo {n}.\tGeh {n}.\n")
    notes = [line for line in cli("check", "en,de=parts")[1].splitlines() if "parts" in line]
    assert len(notes) < 15 and any("and 299 more: line 2 is taken as a header" in n for n in notes)


@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
def test_a_run_with_a_warm_cache_decodes_no_whole_file(train, pairs, monkeypatch, name):
    path = write(name, "\n".join((" " if name == "a.txt" else "\t").join(pair) for pair in pairs))
    train(train=path, max_update=2, stop_after=1)
    for decoder in ("xlm.data.sniff.text_form", "xlm.data.files.raw_chunks"):
        monkeypatch.setattr(decoder, lambda *_: pytest.fail("it decodes the file"))
    xlm.train(re_training="checkpoints", device="cpu")
    assert metrics_of("checkpoints")[-1]["update"] == 2
    train(train=path, max_update=1, savedir="another")
    assert metrics_of("another")[-1]["update"] == 1


def test_a_checkpoints_progress_is_read_without_its_tensors(models, monkeypatch):
    monkeypatch.setattr("zipfile.ZipFile.testzip", lambda _: pytest.fail("it reads every tensor"))
    assert summary_of(models["causal"].path)["update"] > 0


def test_a_wide_beam_takes_memory_in_proportion_and_finds_the_same(models, pairs, monkeypatch):
    masks, build = [], KVCache.advance

    def advance(cache, steps):
        masks.append(0 if (mask := build(cache, steps)) is None else mask.numel())
        return mask

    def translated():
        flags = {"beam": 60, "num_samples": 3, "max_new_tokens": 6, "repetition_penalty": 1.2}
        return models["translation"].translate([en for en, _ in pairs[:12]], to="de", **flags)

    monkeypatch.setattr(KVCache, "advance", advance)
    wide = translated()
    assert 0 < max(masks) < 512 * 40
    monkeypatch.setattr("xlm.decoding.states.WIDEST_SHARED_BEAM", 60)
    assert translated() == wide
    assert max(masks) > 512 * 40 * 5
