import configparser
import re
import subprocess
import sys

import pytest

import xlm
from tests.support import ROOT, same_weights, write
from xlm.cli import build_parser, main
from xlm.config import GenerateOptions, TrainOptions, flag
from xlm.config.resolve import UserOptions, for_new_run, read_preset, shipped_names
from xlm.tasks.base import transformer_config


def new_options(flags):
    return for_new_run(UserOptions.read(flags))


def test_the_defaults_are_the_small_preset():
    small, plain = TrainOptions.of(read_preset("small", TrainOptions)[0]), TrainOptions()
    assert (plain.embed_dim, plain.hidden_dim, plain.layers, plain.heads) == (256, 1024, 4, 8)
    assert small.tokens_per_update == plain.tokens_per_update
    assert small.to_dict() | {"batch_tokens": None} == plain.to_dict()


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
    assert read_preset(path, TrainOptions)[0] == {"layers": 3, "embed_dim": 64}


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


def test_the_help_opens_with_examples_and_the_flags_that_most_runs_need(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    opening = capsys.readouterr().out.partition("\nData:")[0]
    assert len(re.findall(r"^  --", opening, re.MULTILINE)) == 12
    examples = re.findall(r"^  xlm (train .*)", opening, re.MULTILINE)
    assert len(examples) == 4
    assert all(build_parser().parse_args(example.split()).command for example in examples)


def test_unknown_keywords_are_refused():
    with pytest.raises(xlm.OptionError, match="Did you mean max_epoch"):
        xlm.train(max_epochs=1)
    with pytest.raises(xlm.OptionError, match="Choose one"):
        GenerateOptions(beam=4, temperature=0.5)


def test_every_package_is_installed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {".".join(p.parent.relative_to(ROOT).parts) for p in ROOT.glob("xlm/**/__init__.py")}
    assert {*setup["options"]["packages"].split()} >= found | {
        "xlm.presets",
        "xlm.presets.templates",
    }
