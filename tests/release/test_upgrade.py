"""The edge cases of bringing stored checkpoints, presets and plans up to date."""

import dataclasses
import json
import tomllib

import pytest
import torch

import xlm
from tests.support import ROOT, options_of, state_of, write
from xlm.config import TrainOptions
from xlm.config.presets import read_preset, shipped_names, to_toml
from xlm.nn.transformer import TransformerConfig
from xlm.training.state import Progress
from xlm.upgrade import FORMAT, upgrade, upgrade_plan, upgrade_preset, upgrade_stage

FORMAT_1 = ROOT / "tests" / "format1"
OLD_CHECKPOINTS = sorted([*FORMAT_1.rglob("checkpoint_last.pt"), FORMAT_1 / "checkpoint.pt"])


def field_names(kind):
    return {field.name for field in dataclasses.fields(kind)}


def without_tensors(state):
    """A copy that `==` can compare."""
    if isinstance(state, dict):
        return {key: without_tensors(value) for key, value in state.items()}
    if isinstance(state, list):
        return [without_tensors(value) for value in state]
    return id(state) if isinstance(state, torch.Tensor) else state


@pytest.fixture
def old():
    return state_of(FORMAT_1 / "runs/causal")


@pytest.mark.parametrize("path", OLD_CHECKPOINTS, ids=lambda path: path.parent.name)
def test_an_old_checkpoint_gets_todays_fields_once_and_is_itself_left_alone(path):
    stored = state_of(path)
    before = without_tensors(stored)
    upgraded = upgrade(stored)
    assert (stored["format"], upgraded["format"]) == (1, FORMAT)
    assert upgraded["model"].keys() <= field_names(TransformerConfig)
    assert upgraded["progress"].keys() <= field_names(Progress)
    assert without_tensors(stored) == before
    assert without_tensors(upgrade(upgraded)) == without_tensors(upgraded)


@pytest.mark.parametrize("task", ["causal", "translation"])
def test_a_current_checkpoint_needs_no_change(models, task):
    state = state_of(models[task].path)
    assert without_tensors(upgrade(state)) == without_tensors(state)


def test_renamed_fields_keep_their_values(old):
    old["model"] |= {"gated_dim": 24, "shared_heads": 1, "rotary_stretch": 2.0}
    old["progress"]["trouble"] = 2.5
    upgraded = upgrade(old)
    model = upgraded["model"]
    assert (model["intermediate_size"], model["kv_heads"], model["rope_scaling"]) == (24, 1, 2.0)
    assert upgraded["progress"]["skipped_updates"] == 2.5


def test_an_option_that_a_run_lacks_means_what_it_meant_then(old):
    assert "valid_share" not in old["args"]
    old["args"] |= {"valid_pairs": None, "batch_size": None, "batch_tokens": None}
    options = upgrade(old)["args"]
    assert (options["valid_share"], options["valid_pairs"]) == (1, 1000)
    assert options["batch_tokens"] == 2048
    assert options["valid_share"] != TrainOptions.valid_share


def test_an_option_that_a_run_has_is_kept_even_if_it_is_zero(old):
    chosen = {"valid_pairs": 0, "reverse_share": 0.0, "calibrate": True, "batch_size": 3}
    old["args"] |= chosen
    options = upgrade(old)["args"]
    assert options.items() >= chosen.items()
    assert not options.get("batch_tokens")


def test_a_vocabulary_size_beyond_todays_bound_still_opens(old):
    old["args"]["vocab_size"] = 10**12
    torch.save(old, "huge.pt")
    assert xlm.load("huge.pt", device="cpu").tokenizer.encode("red dog")


def test_an_adapters_options_are_upgraded_alone_and_within_a_checkpoint(old):
    adapter = state_of(FORMAT_1 / "summary.adapter")
    assert "weight_init" not in adapter["args"]
    old["adapters"] = {"summary": adapter}
    for upgraded in (upgrade(adapter), upgrade(old)["adapters"]["summary"]):
        assert upgraded["args"]["weight_init"] == "tuned"


@pytest.mark.parametrize("missing", ["format", "args", "model"])
def test_an_old_checkpoint_that_lacks_a_part_is_named_in_the_error(old, missing):
    del old[missing]
    torch.save(old, "partial.pt")
    with pytest.raises(xlm.CheckpointError, match=r"partial\.pt"):
        xlm.load("partial.pt", device="cpu")


# Presets


def test_a_preset_that_someone_wrote_sets_only_what_it_names():
    written = {"layers": 2, "dropout": 0.1}
    assert upgrade_preset(written, is_current=False) == written
    assert upgrade_preset(written | {"preset": "auto"}, is_current=False) == written


def test_only_auto_may_be_named_within_a_preset():
    with pytest.raises(xlm.OptionError, match="names another preset"):
        read_preset(write("mine.toml", 'preset = "tiny"\nlayers = 2'), TrainOptions)


@pytest.mark.parametrize("name", shipped_names())
def test_no_shipped_preset_is_taken_for_an_old_runs_options(name):
    table = tomllib.loads((ROOT / "options" / f"{name}.toml").read_text("utf-8"))
    assert upgrade_preset(table, is_current=False) == table


def test_a_line_deleted_from_todays_options_is_fitted_again(corpus):
    """In the options.toml of an earlier version, a missing line means the old behaviour."""
    lines = to_toml(options_of(task="translation", train=corpus)).splitlines(keepends=True)
    kept = [line for line in lines if not line.startswith("target-position")]
    assert options_of(preset=write("new.toml", "".join(kept))).target_position == 512
    without_version = write("old.toml", "".join(kept[1:]))
    assert options_of(preset=without_version).target_position == 0


# Recipes under way


def later_stage(stage, plan_format=1, **earlier):
    before = upgrade(state_of(FORMAT_1 / "runs/recipe/stage-1"))
    before["args"] |= earlier
    return upgrade_stage(stage, plan_format, before)


def test_a_plan_keeps_its_format_and_a_new_one_is_left_alone():
    plan = json.loads((FORMAT_1 / "runs/recipe/stages.json").read_text())
    assert upgrade_plan(plan) == plan | {"format": 1}
    assert upgrade_plan(plan | {"format": FORMAT})["format"] == FORMAT
    assert later_stage({"task": "translation"}, FORMAT) == {"task": "translation"}


def test_an_old_stage_keeps_what_it_says():
    stage = {"task": "translation", "translate_share": 1, "calibrate": True}
    assert later_stage(stage).items() >= stage.items()


def test_an_old_translation_stage_is_chosen_by_its_loss_and_back_translation_is_not():
    plain = later_stage({"task": "translation"})
    assert (plain["best_metric"], plain["calibrate"]) == ("valid/loss", False)
    back = later_stage({"task": "translation+backtranslation"})
    assert not back.keys() & {"best_metric", "calibrate"}


@pytest.mark.parametrize("position", [0, 512])
def test_an_old_stage_has_the_target_position_of_the_one_before(position):
    stage = later_stage({"task": "translation"}, target_position=position)
    assert stage["target_position"] == position


def test_an_old_stage_without_a_task_is_causal_unless_the_task_was_kept():
    assert later_stage({"train": ["a.txt"]}, task="masked")["task"] == "causal"
    assert later_stage({"train": ["a.txt"]}, task="tag")["task"] == "tag"
    assert later_stage({"template": ["qa"]}, task="masked")["task"] == "prompted"


@pytest.mark.parametrize(("task", "is_slow"), [("causal", True), ("mine:Causal", False)])
def test_only_the_built_in_causal_task_had_slow_counted_embeddings(task, is_slow):
    state = state_of(FORMAT_1 / "runs/causal")
    state["args"] |= {"task": task, "count_init": True}
    assert upgrade(state)["slow_embeddings"] is is_slow


def test_a_tagged_files_own_dialect_becomes_a_tables():
    extras = {"comma": ";", "has_tabs": False, "numbers_sentences": True}
    state = {"args": {}, "format": 2, "file_layouts": {"digest": [{"layout": {"extras": extras}}]}}
    (reading,) = upgrade(state)["file_layouts"]["digest"]
    assert reading["layout"]["dialect"] == {"delimiter": ";", "quoted": True}
    assert reading["layout"]["extras"]["id_columns"] == [0]


@pytest.mark.parametrize(("budget", "epochs"), [({}, 10), ({"max_minutes": 5}, None)])
def test_an_old_recipes_classifier_keeps_its_epochs(budget, epochs):
    args = {"task": "masked", "preset": "tiny", "target_position": 0, "dropout": 0.0}
    stage = upgrade_stage({"task": "classify"} | budget, 1, {"args": args, "imported": None})
    assert stage.get("max_epoch") == epochs
