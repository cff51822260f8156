"""The edge cases of bringing stored checkpoints, presets and plans up to date."""

import copy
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
from xlm.upgrade import FORMAT, upgrade, upgrade_plan, upgrade_preset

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


def upgraded_stages(*stages):
    return upgrade_plan({"stages": list(stages), "done": 0})["stages"]


def test_an_old_plan_is_upgraded_once_and_keeps_what_its_stages_say():
    plan = json.loads((FORMAT_1 / "runs/recipe/stages.json").read_text())
    plan["stages"][1] |= {"translate_share": 1, "calibrate": True}
    before = copy.deepcopy(plan)
    upgraded = upgrade_plan(plan)
    assert plan == before
    assert upgrade_plan(upgraded) == upgraded
    assert upgraded["done"] == plan["done"]
    for stage, planned in zip(upgraded["stages"], plan["stages"], strict=True):
        assert stage.items() >= planned.items()


def test_an_old_translation_stage_is_chosen_by_its_loss_and_back_translation_is_not():
    plain, back = upgraded_stages({"task": "translation"}, {"task": "translation+backtranslation"})
    assert (plain["best_metric"], plain["calibrate"]) == ("valid/loss", False)
    assert not back.keys() & {"best_metric", "calibrate"}


def test_an_old_stage_takes_the_diagonal_only_from_a_translator_before_it():
    stages = upgraded_stages({"task": "masked"}, {"task": "translation"}, {"task": "translation"})
    assert [stage.get("target_position") for stage in stages] == [0, 0, None]
    (after_init,) = upgraded_stages({"task": "translation", "init": "run"})
    assert "target_position" not in after_init
