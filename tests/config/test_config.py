import re
import subprocess
import sys

import pytest

import xlm
from tests.support import ROOT, same_weights, write
from xlm.cli import build_parser, main
from xlm.config import GenerateOptions, TrainOptions, flag, options_class
from xlm.config.presets import read_preset, shipped_names
from xlm.tasks.model_config import transformer_config
from xlm.training.resolve import UserOptions, resolve


def new_options(flags):
    return resolve(UserOptions.read(flags).with_sample_sizes(), init=None, fitted={})


def test_every_preset_is_valid_and_keeps_the_usual_feed_forward_cost():
    assert {"tiny", "small", "base", "large"} <= set(shipped_names())
    for name in shipped_names():
        options = new_options({"preset": name})
        gated = transformer_config(options, 1000, 1).intermediate_size
        matrices = 3 if options.architecture == "llama" else 2
        assert matrices * gated == pytest.approx(2 * options.hidden_dim, rel=0.02)


def test_flags_override_a_preset():
    options = new_options({"preset": "tiny", "layers": 2, "batch_size": 8})
    assert (options.embed_dim, options.layers, options.batch_tokens) == (128, 2, None)


def test_only_the_sample_defaults_to_tiny():
    assert new_options({}).embed_dim == 128
    assert new_options({"train": ("a.txt",)}).embed_dim == 256


def test_ten_epochs_unless_a_budget_is_given():
    assert new_options({}).max_epoch == 10
    assert new_options({"max_minutes": 1.0}).max_epoch is None
    assert new_options({"max_epoch": 0}).max_epoch == 0


def test_word_vocabularies_are_bounded_only_on_request():
    assert new_options({"min_freq": 2, "preset": "tiny"}).vocab_size == 0
    assert new_options({"tokenizer": "word", "vocab_size": 50}).vocab_size == 50


def test_options_toml_repeats_a_run(train):
    train(task="masked+translation", directions=["en-de"], seed=5, savedir="first")
    xlm.train(preset="first/options.toml", savedir="second", device="cpu")
    assert same_weights("first", "second")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_preset_saved_on_windows(encoding):
    path = write("mine.toml", "layers = 3\r\nembed_dim = 64\r\n".encode(encoding))
    assert read_preset(path, TrainOptions).options == {"layers": 3, "embed_dim": 64}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer = 3", "Did you mean layers"),
        ('layers = "3"', "--layers must be a whole number"),
        ("layers = true", "--layers must be a whole number"),
        ("dropout = nan", "finite"),
        ("# layers = 3", "sets no option"),
        ("layers: 3", "not TOML.*line 1"),
        ('task = "evil:Task"', "never imported"),
    ],
)
def test_a_bad_preset_is_named(text, message):
    with pytest.raises(xlm.OptionError, match=message) as caught:
        new_options({"preset": write("bad.toml", text)})
    assert "bad.toml" in str(caught.value)


def test_a_preset_may_number_its_columns():
    assert new_options({"preset": write("a.toml", "columns = [1, 2]")}).columns == ("1", "2")


@pytest.mark.parametrize(
    "words",
    [
        "train --lr 1e39",
        "train --vocab-size 2147483648",
        "train --threads 2147483648",
        f"train --micro-batch-size {10**30}",
        "generate --checkpoint none --prompt a --length-penalty 1000",
        "generate --checkpoint none --prompt a --num-samples 1000000000",
    ],
)
def test_a_number_past_its_bound_is_refused(cli, words):
    status, _, error = cli(*words.split())
    assert status == 2 and f"{words.split()[-2]} must be at most" in error


def test_every_boolean_flag_has_a_negative():
    parser = build_parser()
    for name, option in TrainOptions.declared().items():
        if option.kind is bool:
            assert vars(parser.parse_args(["train", "--no-" + flag(name)[2:]]))[name] is False


@pytest.mark.parametrize("command", ["train", "generate", "vocab", "check", "export"])
def test_help_does_not_import_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "xlm", command, "--help"],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    assert result.returncode == 0
    assert "(default:" in result.stdout
    assert not re.search(r"\| +(torch|numpy)\b", result.stderr)


def help_of(capsys, *words):
    with pytest.raises(SystemExit):
        main(["train", *words])
    return capsys.readouterr().out


def flags_in(help_text):
    return set(re.findall(r"^  (--[a-z-]+)", help_text, re.MULTILINE))


def test_the_help_is_short_and_its_examples_parse(capsys):
    text = help_of(capsys, "--help")
    assert len(flags_in(text)) < 30
    examples = re.findall(r"^  xlm (train .*)", text, re.MULTILINE)
    assert len(examples) == 4
    assert all(build_parser().parse_args(example.split()).command for example in examples)


def test_the_help_has_the_flags_of_the_task_at_hand(capsys):
    masked = flags_in(help_of(capsys, "--task", "masked", "--help"))
    both = flags_in(help_of(capsys, "--help", "--task", "translation+backtranslation"))
    assert "--mask-rate" in masked - both
    assert {"--directions", "--denoise-share"} <= both - masked


def test_help_all_has_every_flag(capsys):
    assert flags_in(help_of(capsys, "--help-all")) >= set(map(flag, options_class().declared()))


def test_unknown_keywords_are_refused():
    with pytest.raises(xlm.OptionError, match="Did you mean max_epoch"):
        xlm.train(max_epochs=1)
    with pytest.raises(xlm.OptionError, match="Choose one"):
        GenerateOptions(beam=4, temperature=0.5)
