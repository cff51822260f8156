import json
import logging
from pathlib import Path

import pytest

import xlm
from tests.records import RECORDS
from tests.support import SPECK, jsonl, metrics_of, same_weights, state_of, write


@pytest.fixture
def recipe(corpus):
    common = "".join(
        f"{name} = {json.dumps(value)}\n" for name, value in SPECK.items() if name != "device"
    )
    stages = [
        f"train = {json.dumps(corpus)}\nmax-update = 4",
        f'template = "qa"\ntrain = "{jsonl("qa.jsonl", RECORDS["qa"])}"\nlr = 0.02\nmax-update = 9',
        'template = "qa"\ntrain = "qa.jsonl"\nadapter = "qa:4"',
    ]
    text = common + "max-epoch = 2\n" + "".join(f"[[stage]]\n{stage}\n" for stage in stages)
    return write("recipe.toml", text)


def test_stages_follow_each_other_and_resume_in_the_middle(recipe, cli):
    model = xlm.train(preset=recipe, savedir="whole", device="cpu")
    assert model.adapters == ["qa"]
    first, second = (state_of(f"whole/stage-{n}") for n in (1, 2))
    assert (first["iteration"], second["iteration"], state_of("whole")["epoch"]) == (4, 9, 2)
    assert (second["args"]["lr"], second["args"]["init"]) == (0.02, str(Path("whole/stage-1")))

    xlm.train(preset=recipe, seed=5, device="cpu")  # whose stages must not be taken for ours
    status, _, errors = cli("train", "--preset", recipe, "--stop-after", 6, "--device", "cpu")
    assert (status, state_of("checkpoints/stage-2")["iteration"]) == (0, 6)
    assert errors.endswith("--re-training checkpoints\n")
    Path(recipe).unlink()
    status, _, errors = cli("train", "--re-training", "checkpoints", "--device", "cpu")
    assert status == 0 and "Stage 1" not in errors and "Resume with" not in errors
    assert same_weights("whole", "checkpoints")
    assert metrics_of("whole/stage-2") == metrics_of("checkpoints/stage-2")
    xlm.train(re_training="checkpoints", max_epoch=3, device="cpu")
    assert state_of("checkpoints")["epoch"] == 3


def test_a_stage_goes_on_with_the_data_and_spares_the_recipes_origin(train, corpus):
    origin = train(task="masked").path.read_bytes()
    text = f'[[stage]]\ntask = "masked"\ntrain = {json.dumps(corpus)}\n[[stage]]\nlr = 0.001\n'
    xlm.train(
        preset=write("r.toml", text), init="checkpoints", overwrite=True, max_update=1, device="cpu"
    )
    args = state_of("checkpoints")["args"]
    assert (args["task"], args["train"], args["lr"]) == ("masked", [corpus], 0.001)
    assert origin in map(Path.read_bytes, Path("checkpoints").glob("earlier-*/*.pt"))


def test_the_same_command_starts_goes_on_and_ends(recipe, caplog, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    for stop in (2, 6, None, None):
        xlm.train(preset=recipe, re_training="auto", stop_after=stop, device="cpu")
    assert caplog.text.count("This run has finished") == 1
    assert not list(Path("checkpoints").rglob("earlier-*"))
    xlm.train(preset=recipe, savedir="whole", re_training="auto", device="cpu")
    assert same_weights("whole", "checkpoints")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('valid = "missing.txt"', r"stage 3 of recipe\.toml: .*missing\.txt: no such file"),
        ("lrr = 1", "stage 3 of recipe.toml: unknown option 'lrr'"),
        ('savedir = "x"', "for the whole run"),
        ('task = "os:system"', "never imported"),
        ("layers = 3", "--layers"),
        ('teacher = "nobody.pt"', "no such checkpoint"),
        ('columns = ["a", "b", "c"]', "lacks the field 'a'"),
    ],
)
def test_a_mistake_in_a_late_stage_fails_at_once(recipe, line, message):
    write(recipe, Path(recipe).read_text() + line)
    with pytest.raises(xlm.XLMError, match=message):
        xlm.train(preset=recipe)
    assert not Path("checkpoints").exists()


def test_samples_are_printed_every_few_updates_and_change_nothing(train, caplog):
    caplog.set_level(logging.INFO, "xlm")
    train(max_update=7, show_updates=2, show_samples=1, savedir="shown")
    assert caplog.text.count("  →  ") == 4
    train(max_update=7)
    assert same_weights("shown", "checkpoints")


def test_many_samples_at_several_temperatures_go_to_a_file(models, cli):
    flags = [
        "--checkpoint",
        models["causal"].path,
        "--prompt",
        "",
        "--num-samples",
        150,
        "--seed",
        3,
    ]
    flags += ["--temperature", 0.3, 2, "--max-new-tokens", 6, "--min-new-tokens", 6]
    cli("generate", *flags, "--output", "a.txt")
    cli("generate", *flags, "--output", "b.jsonl", "--format", "jsonl", "--batch-size", 7)
    rows = list(map(json.loads, Path("b.jsonl").read_bytes().splitlines()))
    assert len(Path("a.txt").read_bytes().splitlines()) == 300
    assert [row["temperature"] for row in rows] == [0.3] * 150 + [2] * 150
    options = {"num_samples": 150, "seed": 3, "max_new_tokens": 6, "min_new_tokens": 6}
    texts = models["causal"].generate("", temperature=[0.3, 2], **options)
    assert texts == [row["text"] for row in rows]
    assert texts[150:] == models["causal"].generate("", temperature=2, **options)
    assert len(set(texts[:150])) < len(set(texts[150:]))


def test_a_second_preset_is_refused(recipe, cli):
    status, _, errors = cli("train", "--preset", recipe, "--preset", "tiny")
    assert status == 2 and "--preset is given twice" in errors


def test_a_flag_given_on_resuming_holds_after_another_pause(recipe):
    xlm.train(preset=recipe, savedir="run", stop_after=1, device="cpu")
    xlm.train(re_training="run", lr=0.005, stop_after=2, device="cpu")
    xlm.train(re_training="run", device="cpu")
    assert {state_of(folder)["args"]["lr"] for folder in ("run/stage-1", "run/stage-2", "run")} == {
        0.005
    }
