"""One set of defaults: a flag changes only itself, and presets and --init keep the rest."""

import tomllib

import pytest
import torch

import xlm
from tests.support import SPECK, as_flags, options_of, write
from xlm.config.presets import to_toml
from xlm.sample import sample_pairs

SHAPE = {name: SPECK[name] for name in ("embed_dim", "hidden_dim", "layers", "heads")}
FOR_EVERY_TRANSLATOR = {
    "target-position": 512,
    "best-metric": "valid/chrf",
    "calibrate": True,
    "translate-share": 0.9,
    "reverse-share": 0.3,
    "src-maxlen": 256,
}


def toml_of(**flags):
    return to_toml(options_of(**flags))


def settings_of(**flags):
    return tomllib.loads(toml_of(**flags))


def differences(first, second):
    return {key for key in first.keys() | second.keys() if first.get(key) != second.get(key)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, corpus, labelled, models):
    folder = tmp_path_factory.mktemp("texts")
    lines = "".join(f"{de}\n" for _, de in sample_pairs(("en", "de"), 200, seed=8))
    text = "de=" + write(folder / "a.de", lines)
    return {
        "causal": {"task": "causal", "train": [text]},
        "masked": {"task": "masked", "train": [text], "max_minutes": 0.1},
        "translation": {"task": "translation", "train": [corpus]},
        "backtranslation": {"task": "translation+backtranslation", "train": [corpus, text]},
        "classify": {"task": "classify", "train": [labelled]},
        "tiny": {"task": "translation", "train": [corpus], "preset": "tiny", "max_update": 500},
        "init": {"init": models["translation"].path, "train": [corpus]},
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", ["causal", "masked", "translation", "backtranslation", "classify", "tiny", "init"]
)
def test_each_flag_at_its_default_value_changes_nothing(runs, run):
    expected = toml_of(**runs[run])
    chosen = {key.replace("-", "_"): value for key, value in tomllib.loads(expected).items()}
    assert len(chosen) > 70
    for name, value in chosen.items():
        if name not in chosen["paced"]:  # Giving such a rate fixes it, whatever the speed.
            assert toml_of(**runs[run] | {name: value}) == expected, name


@pytest.mark.parametrize("run", ["causal", "masked", "translation", "classify", "init"])
def test_all_flags_at_their_default_values_change_nothing(runs, run):
    expected = toml_of(**runs[run])
    chosen = {key.replace("-", "_"): value for key, value in tomllib.loads(expected).items()}
    assert toml_of(**runs[run] | chosen) == expected


@pytest.mark.parametrize("flags", [{"lr": 0.01}, {"tokenizer": "bpe"}, {"contrastive": 2}])
def test_a_value_that_other_options_imply_may_be_given_too(runs, flags):
    assert toml_of(**runs["translation"], **flags) == toml_of(**runs["translation"])


@pytest.mark.parametrize(
    ("flags", "also"),
    [
        ({"layers": 2}, set()),
        ({"heads": 2}, set()),
        ({"hidden_dim": 64}, set()),
        ({"vocab_size": 500}, set()),
        ({"batch_tokens": 8192}, set()),
        ({"dropout": 0.5}, set()),
        ({"embed_dim": 64}, {"hidden-dim", "heads"}),
        ({"optimizer": "adamw"}, {"weight-decay", "count-init", "topic-share", "link-weight"}),
        ({"patience": 2}, {"valid-share"}),
    ],
)
def test_another_value_changes_only_itself_and_what_follows_from_it(runs, flags, also):
    """The budget is in updates, so that a larger batch or model could have changed the passes."""
    base = runs["translation"] | {"max_update": 100}
    (name,) = flags
    changed = differences(settings_of(**base), settings_of(**base, **flags))
    assert changed == {name.replace("_", "-"), *also}


def test_heads_are_checked_against_the_fitted_width(runs):
    with pytest.raises(xlm.OptionError, match="--embed-dim 128 does not split into 6 heads"):
        toml_of(**runs["causal"], heads=6)


def test_a_size_preset_sets_only_sizes(runs):
    default = settings_of(**runs["translation"])
    tiny = settings_of(**runs["translation"], preset="tiny")
    assert differences(default, tiny) == {"vocab-size", "bptt-len"}
    assert tiny.items() >= FOR_EVERY_TRANSLATOR.items()


def test_the_regularization_suits_a_presets_batch(runs):
    short = runs["causal"] | {"max_update": 8}
    large = write("large.toml", "batch-tokens = 16384")
    assert settings_of(**short)["dropout"] == 0 < settings_of(**short, preset=large)["dropout"]


def test_init_keeps_the_task_and_what_is_good_for_a_translator(runs):
    settings = settings_of(**runs["init"])
    assert settings["task"] == "translation"
    assert settings.items() >= FOR_EVERY_TRANSLATOR.items()


def test_a_masked_model_learns_to_translate_on_the_diagonal(models, corpus):
    settings = settings_of(init=models["masked"].path, task="translation", train=corpus)
    assert settings.items() >= FOR_EVERY_TRANSLATOR.items()


def test_a_translator_or_a_frozen_model_keeps_its_positions(train, models, corpus):
    first = train(task="translation", target_position=0, max_update=1)
    assert settings_of(init=first.path, train=corpus, savedir="b")["target-position"] == 0
    frozen = {"init": models["masked"].path, "adapter": "de", "task": "translation"}
    assert settings_of(**frozen, train=corpus, savedir="c")["target-position"] == 0


def test_the_longest_pair_fits_a_models_learned_positions(corpus):
    model = xlm.train(
        task="translation", architecture="bert", train=corpus, max_update=1, **SHAPE, device="cpu"
    )
    assert model.tasks["translation"].transformer.config.positions == 512


@pytest.mark.parametrize("run", ["causal", "masked", "translation"])
def test_plain_is_the_same_model_without_our_methods(runs, run):
    default = settings_of(**runs[run])
    plain = settings_of(**runs[run], preset="plain")
    sizes = {"embed-dim", "layers", "heads", "vocab-size", "batch-tokens", "max-epoch", "dropout"}
    assert not differences(default, plain) & sizes
    assert (plain["optimizer"], plain["weight-init"]) == ("adamw", "standard")
    assert plain["mask-rate"] == 0.15
    methods = ("count-init", "spread-masks", "target-position", "calibrate", "subword-dropout")
    assert not any(plain[name] for name in methods)


def test_a_tasks_own_defaults_win_over_the_fitted_ones(runs):
    class Regularized(xlm.TranslationLM):
        defaults = {"dropout": 0.45, "translate_share": 1}  # noqa: RUF012

    changed = runs["translation"] | {"task": Regularized}
    settings = settings_of(**changed)
    assert differences(settings_of(**runs["translation"]), settings) == {
        "task", "dropout", "translate-share",
    }  # fmt: skip
    assert settings["dropout"] == 0.45
    assert settings_of(**changed, dropout=0.05)["dropout"] == 0.05


def test_a_runs_options_follow_a_changed_flag_as_the_run_would_have(runs):
    preset = write("options.toml", toml_of(**runs["causal"]))
    trainer = xlm.Trainer(preset=preset, optimizer="sgd", count_init=False, device="cpu")
    assert trainer.options.peak_lr == 0.2


def test_a_dry_run_prints_what_the_run_would_store_and_writes_nothing(runs, cli, tmp_path):
    flags = as_flags(**runs["translation"], max_update=1, savedir="run", device="cpu")
    status, printed, _ = cli("train", *flags, "--dry-run")
    assert status == 0 and not list(tmp_path.iterdir())
    assert cli("train", *flags)[0] == 0
    assert printed == (tmp_path / "run/options.toml").read_text()


def test_a_dry_run_of_a_recipe_shows_its_first_stage_and_writes_no_plan(runs, cli, tmp_path):
    recipe = write("recipe.toml", '[[stage]]\ntask = "masked"\n[[stage]]\ntask = "translation"\n')
    flags = as_flags(preset=recipe, train=runs["translation"]["train"], device="cpu")
    status, printed, _ = cli("train", *flags, "--dry-run")
    assert status == 0 and tomllib.loads(printed)["task"] == "masked"
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.toml"]


def test_a_tasks_defaults_win_over_what_init_passes_on(train, labelled, corpus):
    documents = train(task="masked", lines="document", max_update=1).path
    assert settings_of(init=documents, train=corpus, savedir="a")["lines"] == "document"
    classifier = settings_of(init=documents, task="classify", train=labelled, savedir="b")
    assert classifier["lines"] == "sentences"


@pytest.mark.parametrize("flags", [{"lr": 0.01}, {"tokenizer": "bpe"}])
def test_with_init_a_flag_that_repeats_the_default_changes_nothing(runs, flags):
    assert toml_of(**runs["init"], **flags) == toml_of(**runs["init"])


def test_a_preset_does_not_move_a_trained_translators_target_but_a_flag_does(runs):
    assert settings_of(**runs["init"], preset="plain")["target-position"] == 512
    assert settings_of(**runs["init"], target_position=0)["target-position"] == 0


def test_init_keeps_the_room_for_long_pairs_but_not_a_lower_limit(train, corpus):
    first = train(task="translation", src_maxlen=400, tgt_maxlen=100, max_update=1)
    settings = settings_of(init=first.path, train=corpus, savedir="b")
    assert (settings["src-maxlen"], settings["tgt-maxlen"]) == (400, 256)


@pytest.mark.parametrize(("common", "second"), [("heads = 2", ""), ("", "embed-dim = 128")])
def test_a_recipe_may_name_a_shape_that_agrees_with_the_fitted_one(corpus, common, second):
    stages = f'[[stage]]\ntask = "masked"\n[[stage]]\ntask = "causal"\n{second}\n'
    recipe = write("recipe.toml", f"max-update = 1\nshow-samples = 0\n{common}\n{stages}")
    model = xlm.train(preset=recipe, train=corpus, device="cpu")
    assert model.tasks["causal"].transformer.config.embed_dim == 128


def test_the_header_says_that_a_model_is_changed(runs, caplog):
    class Gelu(xlm.CausalLM):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.transformer.blocks[0].feed_forward = torch.nn.GELU()

    caplog.set_level("INFO", "xlm")
    toml_of(**runs["causal"])
    assert "a changed model" not in caplog.text
    toml_of(**runs["causal"] | {"task": Gelu})
    assert "a changed model: transformer.blocks.0.feed_forward" in caplog.text
