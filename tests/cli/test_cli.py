import io
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, SPECK, as_flags, run_script, snapshot, state_of, write

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
MISTAKES = [
    (["--max-epochs", 3], "Did you mean --max-epoch?"),
    (["--layers", "two"], "--layers"),
    (["--layers", 0], "--layers must be at least 1"),
    (["--heads", 3], "--heads"),
    (["--task", "maksed"], "Did you mean masked?"),
    (["--task", "nowhere:Task"], "No module named 'nowhere'"),
    (["--task", "mlm"], "Did you mean masked?"),
    (["--bidirectional"], "--task masked"),
    (["--optimizer", "lion"], "one of muon"),
    (["--preset", "huge"], "auto, base, large, multi30k, plain, small, tiny"),
    (["--train", "missing.txt"], "missing.txt: no such file"),
    (["--valid", "missing.txt"], "missing.txt: no such file"),
    (["--train", "plain.txt", "--task", "translation"], "needs sentence pairs"),
    (["--task", "translation", "--directions", "en-xx"], "the data offers en-de"),
    (["--task", "translation", "--src-maxlen", 1], "no en-de pair is left"),
    (["--embed-path", "missing.vec"], "missing.vec: no such file"),
    (["--tokenizer", "bpe", "--min-freq", 2], "--tokenizer word"),
    (["--tokenizer", "wordpiece"], "bpe, unigram, word or char"),
    (["--vocab-size", 100], "264 or more"),
    (["--batch-size", 4], "not both"),
    (["--best-metric", "bleu"], "valid/causal/en/loss"),
    (["--encoding", "klingon"], "not a known encoding"),
    (["--device", "tpu"], "--device must be"),
    (["--re-training", "missing.pt"], "missing.pt: no such checkpoint"),
    (["--re-training", "plain.txt"], "not an xlm checkpoint"),
    (["--init", "."], "holds no checkpoint"),
    (["--savedir", "plain.txt/run"], "is a file"),
    (["--cache-dir", "plain.txt/cache"], "--cache-dir"),
]


@pytest.mark.parametrize(("flags", "message"), MISTAKES)
def test_a_mistake_gives_one_message_and_leaves_savedir_alone(cli, corpus, models, flags, message):
    write("plain.txt", "Some text.\n")
    data = [] if "--train" in flags else ["--train", corpus]
    used = models["causal"].path.parent
    before = snapshot(used)
    for savedir in ("new", used):
        status, out, err = cli("train", *as_flags(**SPECK, savedir=savedir), *data, *flags)
        assert (status, out, err.count("xlm: error:")) == (2, "", 1)
        assert message in err.splitlines()[-1]
    assert not Path("new").exists()
    assert snapshot(used) == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_gpu_is_an_error_where_there_is_none(cli):
    status, _, err = cli("train", "--gpu")
    assert status == 2
    assert "--gpu needs a GPU" in err


@pytest.mark.slow
def test_the_scripts_as_a_user_runs_them():
    trained = run_script("train.py", *as_flags(**SPECK, task="translation", stop_after=2))
    assert (trained.returncode, trained.stdout) == (0, "")
    assert "synthetic" in trained.stderr
    assert trained.stderr.endswith("train.py --re-training checkpoints\n")
    assert "\r" not in trained.stderr
    flags = ["--to", "de", "--max-new-tokens", 3]
    result = run_script(
        "generate.py", *flags, input="Où\n\nNo <mask>\tÇa\n", env=os.environ | ASCII_LOCALE
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("\n") == 3
    assert result.stdout.endswith("\tÇa\n")


@pytest.mark.slow
def test_names_and_prompts_that_the_locale_cannot_spell():
    settings = {"env": os.environ | ASCII_LOCALE}
    data = write("größe.txt", "Größe zählt.\n" * 2)
    flags = as_flags(**SPECK, train=data, savedir="läuft", stop_after=1)
    assert run_script("train.py", *flags, **settings).stderr.endswith("--re-training 'läuft'\n")
    written = run_script("generate.py", "--checkpoint", "läuft", "--prompt", "Größe", **settings)
    assert written.stdout.startswith("Größe")
    command = [sys.executable, "-m", "xlm", "check", data]
    assert "größe.txt, line 2" in subprocess.check_output(command, encoding="utf-8", **settings)


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_prompt_loop(corpus):
    def on_a_terminal(script, flags, typed=b""):
        ours, theirs = pty.openpty()
        command = [sys.executable, ROOT / script, *flags]
        environment = os.environ | {"TQDM_MININTERVAL": "0"}
        pty.tty.tcsetwinsize(theirs, (24, 120))
        with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
            os.close(theirs)
            os.write(ours, typed)
            screen = b""
            try:
                for chunk in iter(lambda: os.read(ours, 4096), b""):
                    screen += chunk
            except OSError:  # how Linux says that the other side has closed
                pass
        os.close(ours)
        return screen.decode()

    screen = on_a_terminal("train.py", as_flags(**SPECK, train=corpus, task="masked", max_epoch=1))
    assert any("█" in part and "tokens/s" in part and "ppl" in part for part in screen.split("\r"))
    screen = on_a_terminal("generate.py", [], b"no mask\nA <mask>.\n\x04")
    assert "not trained to continue" in screen
    assert "mask 1:" in screen


def test_a_pipe_can_be_trained_on_and_resumed(cli, pairs, monkeypatch):
    text = "".join(en + "\n" for en, _ in pairs)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert cli("train", *as_flags(**SPECK, train="en=-", max_update=4, stop_after=2))[0] == 0
    assert cli("train", "--re-training", "checkpoints")[0] == 0
    assert state_of("checkpoints")["iteration"] == 4


def test_n_lines_in_give_n_lines_out(cli, models):
    flags = ["--checkpoint", models["causal"].path.parent, "--min-new-tokens", 60, "--seed", 1]
    flags += ["--input", write("in.txt", "The\r\n\r\nEin\u2028Hund".encode("utf-16"))]
    status, out, _ = cli("generate", *flags, "--num-samples", 2)
    assert status == 0
    assert [line[:3] for line in out.splitlines()] == ["The", "The", "", "", "Ein", "Ein"]
    assert "\\n" in out
    assert cli("generate", *flags, "--format", "jsonl", "--output", "deep/out.jsonl")[:2] == (0, "")
    rows = list(map(json.loads, Path("deep/out.jsonl").read_text("utf-8").splitlines()))
    assert rows[0]["text"].replace("\n", "\\n") == out.splitlines()[0]
    assert rows[0]["log_probability"] < 0
    assert rows[1] == {"text": ""}


def test_a_bad_line_is_named_before_any_output(cli, models):
    flags = [
        "--checkpoint",
        models["masked"].path,
        "--input",
        write("in.txt", "A <mask>.\nNone.\n"),
    ]
    status, out, err = cli("generate", *flags, "--output", write("out.txt", "earlier"))
    assert (status, out) == (2, "")
    assert "input line 2" in err
    assert Path("out.txt").read_text() == "earlier"


def test_a_filled_prompt_shows_its_candidates(cli, models):
    flags = ["--checkpoint", models["masked"].path, "--prompt", "The <mask>.", "--candidates", 3]
    text, listing = cli("generate", *flags)[1].splitlines()
    row = json.loads(cli("generate", *flags, "--format", "jsonl")[1])
    assert row["text"] == text
    assert listing.count("%") == len(row["candidates"][0]) == 3


def test_vocab(cli, train):
    text = write("t.en", "The dog\nthe cat\nthe dog\n")
    train(train=text, valid=text, tokenizer="word")
    flags = [
        "checkpoints",
        "--text",
        "The fox",
        "--data",
        text,
        write("t.de", "der Hund the the\n"),
    ]
    report = json.loads(cli("vocab", *flags, "--json")[1])
    assert report["size"] == 9
    assert report["special_tokens"] == ["<unk>", "<pad>", "<bos>", "<eos>", "<sep>", "<mask>"]
    assert (report["commonest"][0], report["rarest"][0]) == (["the", 3], ["cat", 1])
    assert report["tokens"] == [["the", "<unk>"]]
    assert (report["vocab/en/tokens_per_word"], report["vocab/de/unknown_rate"]) == (1, 0.5)
    assert report["vocab/en-de/overlap"] == pytest.approx(1 / 3)
    readable = cli("vocab", *flags)[1]
    assert all(part in readable for part in ("9 types", "the 3", "50.00%", "overlap: 33.3%"))


def test_vocab_shows_byte_fallback(cli, models):
    flags = [models["causal"].path, "--data", "zh=" + write("a.txt", "中文\n"), "--json"]
    assert json.loads(cli("vocab", *flags)[1])["vocab/zh/byte_fallback_rate"] == 6 / 7


def test_generate_never_replaces_its_input(cli, models):
    path = write("a.txt", "The dog\n")
    status, _, err = cli(
        "generate", "--checkpoint", models["causal"].path, "--input", path, "--output", path
    )
    assert (status, Path(path).read_text()) == (2, "The dog\n")
    assert "would replace the input" in err


def test_translating_into_the_inputs_own_language_draws_a_note(cli, models, pairs):
    asking = ("generate", "--checkpoint", models["translation"].path, "--prompt", pairs[0][0])
    assert "in en already" in cli(*asking, "--to", "en")[2]
    assert "already" not in cli(*asking, "--to", "de")[2]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that is always full")
def test_a_full_disk_under_standard_output():
    command = [sys.executable, "-m", "xlm", "check", write("a.txt", "Text.\n")]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_init_without_a_task_keeps_the_models(cli, models, corpus):
    status, printed, _ = cli(
        "train", "--init", models["masked"].path, "--train", corpus, "--dry-run"
    )
    assert status == 0 and 'task = "masked"' in printed
