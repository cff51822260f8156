"""What users stored with the release opens whole. tests/format1 must never be written again."""

import json
import shutil
from pathlib import Path

import pytest

import xlm
from tests.release.freeze import (
    PAUSE,
    RUNS,
    answers,
    data_of,
    ending,
    paused_run,
    resume,
    write_files,
)
from tests.support import ROOT, metrics_of, state_of

FORMAT_1 = ROOT / "tests" / "format1"
EXPECTED = json.loads((FORMAT_1 / "runs/expected.json").read_text())


def alike(expected):
    """Other processors round differently."""
    return pytest.approx(expected, rel=2e-3, abs=2e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_answers_as_it_did(name):
    write_files()
    found = answers(name, FORMAT_1 / "runs" / paused_run(name))
    expected = dict(EXPECTED[name]["answers"])
    assert found.pop("output") == expected.pop("output")
    assert {str(key): value for key, value in found.items()} == alike(expected)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_end(name, caplog):
    write_files()
    shutil.copytree(FORMAT_1 / "runs" / name, "run")
    paused = paused_run(name).replace(name, "run")
    history = metrics_of(paused)
    if name == "recipe":  # its plan names the data where it lay
        plan, made_in = Path("run/stages.json"), (FORMAT_1 / "runs/made_in.txt").read_text()
        plan.write_text(plan.read_text().replace(f"{made_in}/", ""))
        xlm.train(re_training=paused, train="en,de=pairs.tsv", stop_after=PAUSE + 1, device="cpu")
    resume(name, "run")
    assert ending("run") == alike(EXPECTED[name]["ending"])
    assert metrics_of(paused)[: len(history)] == history
    assert "changed" not in caplog.text


@pytest.mark.parametrize("name", sorted(RUNS.keys() - {"adapter", "recipe"}))
def test_a_runs_options_are_still_a_preset(name):
    write_files()
    preset = FORMAT_1 / "runs" / name / "options.toml"
    Path("template.toml").unlink()  # the preset holds its text
    xlm.train(preset=preset, **data_of(name), stop_after=PAUSE, device="cpu")
    assert ending("checkpoints") == alike(ending(preset.parent))


def test_a_calibrated_translator_decodes_by_its_stored_settings():
    model = xlm.load(FORMAT_1 / "runs/calibrated", device="cpu")
    stored = state_of(model.path)["calibration"]["translation"]["en-de"]
    source = RUNS["calibrated"][1]
    assert model.translate(source, to="de") == model.translate(source, to="de", **stored)
    uncalibrated = {"min_length_ratio": 0, "no_repeat_ngram": 0, "off_target_penalty": 0}
    assert model.translate(source, to="de") != model.translate(source, to="de", **uncalibrated)


@pytest.mark.parametrize("preset", ["options.toml", "runs/translation/options.toml"])
def test_an_old_runs_options_get_none_of_the_defaults_that_came_later(preset):
    write_files()
    data = {"train": "en,de=pairs.tsv", "valid": "en,de=pairs.tsv"}
    options = xlm.Trainer(preset=FORMAT_1 / preset, **data, device="cpu").options
    assert (options.target_position, options.reverse_share, options.calibrate) == (0, 0.5, False)
    assert options.best_metric == "valid/loss"
    assert (options.valid_share, options.valid_pairs) == (1, 1000)
    assert not (options.count_init or options.spread_masks or options.subword_dropout)
    assert options.tokens_per_update == (2048 if preset == "options.toml" else 3 * 32)


def test_an_old_recipes_coming_stages_train_as_they_were_planned():
    write_files()
    shutil.copytree(FORMAT_1 / "runs/recipe/stage-1", "run/stage-1")
    plan = json.loads((FORMAT_1 / "runs/recipe/stages.json").read_text()) | {"done": 1}
    made_in = (FORMAT_1 / "runs/made_in.txt").read_text()
    Path("run/stages.json").write_text(json.dumps(plan).replace(f"{made_in}/", ""))
    xlm.train(re_training="run", stop_after=PAUSE, device="cpu")
    assert ending("run/stage-2") == alike(ending(FORMAT_1 / "runs/recipe/stage-2"))


def test_format_1_loads_generates_and_resumes(caplog):
    model = xlm.load(FORMAT_1 / "checkpoint.pt", device="cpu")
    assert model.tokenizer.encode("red dog") == [283, 282]
    assert model.translate("red dog", to="de") == "rot Hund"
    assert model.fill("big <mask>\tgroß Katze").text == "big cat\tgroß Katze"
    assert model.score("red dog").log_probability == pytest.approx(-1.3691, abs=1e-3)
    assert model.generate("red", temperature=0) in ("red dog", "red cat")
    data = f"en,de={FORMAT_1 / 'pairs.tsv'}"
    resumed = xlm.train(
        re_training=FORMAT_1 / "checkpoint.pt", train=data, valid=data, savedir="run", device="cpu"
    )
    assert state_of("run")["iteration"] == 1500
    assert "changed" not in caplog.text
    assert resumed.translate("red dog", to="de") == "rot Hund"
    again = xlm.train(
        preset=FORMAT_1 / "options.toml", tokenizer=FORMAT_1 / "text.field",
        train=data, valid=data, max_update=1,
    )  # fmt: skip
    assert again.tokenizer.tokens == model.tokenizer.tokens


def test_adapters_of_format_1_write_and_encode_as_they_did():
    model = xlm.load(FORMAT_1 / "checkpoint.pt", device="cpu")
    summary, table = (str(FORMAT_1 / f"{name}.adapter") for name in ("summary", "table"))
    records = [{"document": "red dog"}, {"document": "big cat"}]
    assert model.generate(records, adapter=summary, lang="en") == ["red cat", "red dog"]
    tables = [
        {"context": "red dog", "header": ["<mask>"], "rows": rows}
        for rows in ([["rot"], ["groß"]], [["red"], ["big"]])
    ]
    assert model.generate(tables, adapter=table, lang="en") == ["cat", "dog"]
    (column,) = model.encode_table("red dog", tables[1], adapter=table, lang="en").columns
    assert column[:3] == pytest.approx([-10.970, 1.704, -2.258], abs=2e-3)
