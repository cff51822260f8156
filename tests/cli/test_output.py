"""No command loses a file, or finished work."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import xlm
from tests.support import SPECK, as_flags, metrics_of, same_weights, snapshot, state_of, write
from xlm.dispatch import Dispatcher
from xlm.paths import is_run_file


@pytest.fixture
def run(models):
    write("in/a.txt", "The dog\n")
    write("in/b.npy", "A cat\n")
    return shutil.copytree(models["causal"].path.parent, "run")


@pytest.mark.parametrize(
    "command",
    [
        "generate --checkpoint run --input in --output in/a.txt",
        "generate --checkpoint run --input in/*.txt --output in/../in/a.txt",
        "generate --checkpoint run --input in --output link.txt",
        "generate --checkpoint run --prompt a --output run/checkpoint_best.pt",
        "generate --checkpoint run/checkpoint_best.pt --prompt a --output run/metrics.jsonl",
        "generate --checkpoint copy.pt --prompt a --output run/checkpoint_last.pt",
        "generate --checkpoint copy.pt --prompt a --output copy.pt",
        "embed run --input in --output in/b.npy",
        "report run --output link.html",
    ],
)
def test_no_command_writes_over_what_it_reads_or_over_a_run(run, cli, command):
    Path("link.txt").symlink_to("in/a.txt")
    Path("link.html").symlink_to("run/options.toml")
    shutil.copy("run/checkpoint_best.pt", "copy.pt")
    before = snapshot(".")
    status, _, message = cli(*command.split())
    assert status == 2 and "would replace" in message
    assert snapshot(".") == before


def test_a_hugging_face_folder_and_standard_input_are_inputs_too(run, cli):
    cli("export", "run", "hub")
    flags = "--prompt", "a", "--output", "hub/tokenizer.json"
    assert "would replace a model's file" in cli("generate", "--checkpoint", "hub", *flags)[2]
    for _ in range(2):
        assert cli("generate", "--checkpoint", "hub", *flags[:3], "hub/out.txt")[0] == 0
    kept = os.dup(0)
    with Path("in/a.txt").open() as file:
        os.dup2(file.fileno(), 0)
        message = cli("generate", "--checkpoint", "run", "--output", "in/a.txt")[2]
        os.dup2(kept, 0)
    assert "would replace the input" in message


def test_every_file_of_a_run_is_known_as_one_but_an_output_may_lie_beside_them(run, cli):
    assert all(map(is_run_file, Path(run).iterdir()))
    for _ in range(2):
        assert (
            cli("generate", "--checkpoint", run, "--prompt", "a", "--output", "run/o.txt")[0] == 0
        )


def test_a_descriptor_is_appended_to(run, cli):
    with Path(write("log.txt", "earlier\n")).open("a") as log:
        cli("generate", "--checkpoint", run, "--prompt", "Z", "--output", f"/dev/fd/{log.fileno()}")
    assert Path("log.txt").read_text().startswith("earlier\nZ")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_command_keeps_its_finished_lines(run, cli, monkeypatch, number):
    def answer(dispatcher, prompts, call=Dispatcher.__call__):
        if "16" in prompts:
            signal.raise_signal(number)
        return call(dispatcher, prompts)

    monkeypatch.setattr(Dispatcher, "__call__", answer)
    flags = ["--input", write("a", "\n".join(map(str, range(20)))), "--max-new-tokens", 1]
    flags += ["--output", write("out/o.txt", "earlier\n"), "--batch-size", 1]
    for kept in ("o.unfinished.txt", "o.unfinished-2.txt"):
        status, _, message = cli("generate", "--checkpoint", run, *flags)
        assert status == 128 + number and f"are in out/{kept}" in message
        assert Path("out", kept).read_text().count("\n") == 16
    assert Path("out/o.txt").read_text() == "earlier\n" and len(snapshot("out")) == 3


def test_a_trainer_goes_on_after_a_pause(train, corpus):
    flags = SPECK | {"train": corpus, "max_epoch": 3, "save_epoch": 1, "overwrite": True}
    train(**flags, savedir="unbroken")
    pause = state_of("unbroken/checkpoint_1.pt")["iteration"] + 1
    trainer = xlm.Trainer(**flags, savedir="run", stop_after=pause)
    trainer.run()
    assert not trainer.finished
    trainer.run()
    assert same_weights("run", "unbroken") and metrics_of("run") == metrics_of("unbroken")
    assert Path("run/checkpoint_1.pt").exists()
    train(savedir="run")
    with pytest.raises(xlm.StorageError, match="has changed since the pause"):
        trainer.run()


@pytest.mark.parametrize("data", ["corp", "corp/**/*.txt", "corp/*"])
@pytest.mark.parametrize("savedir", ["corp/run", "corp"])
def test_a_run_inside_its_corpus_resumes(train, pairs, caplog, data, savedir):
    write("corp/a.txt", "\n".join(en for en, _ in pairs))
    train(train=f"en={data}", savedir=savedir, cache_dir="corp/cache", max_update=2, stop_after=1)
    xlm.train(re_training=savedir, device="cpu")
    assert state_of(savedir)["iteration"] == 2 and "changed" not in caplog.text


@pytest.mark.parametrize("savedir", ["./auto", "./-x", "~draft"])
def test_the_printed_command_resumes_this_run(cli, corpus, savedir):
    flags = as_flags(**SPECK, train=corpus, max_update=2, stop_after=1, savedir=savedir)
    words = cli("train", *flags)[2].splitlines()[-1].replace("'", "").split()
    assert cli("train", *words[words.index("--re-training") :], "--device", "cpu")[0] == 0
    assert state_of(savedir)["iteration"] == 2


def test_on_windows_the_command_has_its_quotes_and_a_save_waits_for_a_reader(monkeypatch):
    from xlm.atomic import write_text
    from xlm.paths import shell_line

    refusals = [PermissionError(13, "in use")] * 3

    def replace(path, target, real=Path.replace):
        if refusals:
            raise refusals.pop()
        return real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(Path, "replace", replace)
        patch.setattr("time.sleep", lambda seconds: None)
        write_text(Path("a.txt"), "new")
        line = shell_line(["--re-training", r"C:\my run"])
    assert Path("a.txt").read_text() == "new" and line == r'--re-training "C:\my run"'
