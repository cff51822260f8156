"""The manual's examples are a promise, so each page is followed from top to bottom, as by a reader.

A new example is picked up by itself. If it names a new file or model, add that to files.py.
"""

import functools
import glob
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import xlm
from tests.distributed.launching import ALONE, finish, launch
from tests.docs.files import STAND_INS, write_files
from tests.docs.pages import PAGES, blocks_of, commands_in, words_of, xlm_arguments
from tests.serve.serving import call
from tests.support import ROOT, write
from xlm.cli import build_parser, main
from xlm.config import flag
from xlm.serve.server import Server

# These install or download something. files.py writes what the downloads would give.
NEVER_RUN = ("pip", "make", "git", "cp", "gunzip")
# Other pages are slow if they need a published model or torchrun.
SLOW_PAGES = (
    "backtranslation.md",
    "checkpoints.md",
    "defaults.md",
    "evaluation.md",
    "extending.md",
)


def is_slow(page):
    code = "".join(block.text for block in blocks_of(page))
    return page.name in SLOW_PAGES or any(name in code for name in [*STAND_INS, "torchrun"])


def page_cases():
    cases = []
    for page in PAGES:
        marks = [pytest.mark.slow] if is_slow(page) else []
        cases.append(pytest.param(page, id=page.name, marks=marks))
    return cases


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_files(folder)
    return folder


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """From a published model's name to the folder of a tiny one like it."""

    @functools.cache
    def save_once(name):
        from tests.huggingface.published import save  # transformers takes seconds to import

        family, settings = STAND_INS[name]
        return save(family, tmp_path_factory.mktemp(family), **settings)

    return save_once


@pytest.fixture
def _small_runs_in_python(monkeypatch):
    def shrunk(function):
        return lambda **options: function(**options | small_run(options))

    monkeypatch.setattr(xlm, "train", shrunk(xlm.train))
    monkeypatch.setattr(xlm, "Trainer", shrunk(xlm.Trainer))


@pytest.mark.usefixtures("_small_runs_in_python")
@pytest.mark.parametrize("page", page_cases())
def test_the_examples_run(page, files, stand_in, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # a custom task adds the working folder
    shutil.copytree(files, ".", dirs_exist_ok=True)
    for block in blocks_of(page):
        # A folder of that name is found before the hub is asked.
        for name in STAND_INS:
            if name in block.text:
                shutil.copytree(stand_in(name), name, dirs_exist_ok=True)

        if block.file_name:
            write(block.file_name, block.text)
        elif block.language == "python":
            capsys.readouterr()
            exec(block.text, {})
            assert capsys.readouterr().out, f"this prints nothing:\n{block.text}"
        else:
            assert block.language in ("sh", "console", "text"), f"this is never used:\n{block.text}"

        is_job_script = block.text.startswith("#!")
        for command in commands_in(block):
            if is_job_script or "--nnodes" in command:  # it needs a cluster
                assert_parses(command)
            else:
                run(command, capsys)


def run(command, capsys):
    words = words_of(command)
    arguments = xlm_arguments(words)
    if words[0] in NEVER_RUN:
        return
    if "benchmarks" in command:  # they take hours, on real corpora
        assert_is_a_benchmark(words)
    elif arguments is None:
        run_in_shell(command)
    elif arguments[0] == "serve":
        run_server(arguments, capsys)
    elif words[0] == "torchrun":
        run_in_two_processes(arguments)
    else:
        run_in_this_process(arguments, capsys)


def run_in_this_process(arguments, capsys):
    redirected_to = None
    if ">" in arguments:
        *arguments, _, redirected_to = arguments
    if arguments[0] == "compare":  # A shell would expand the runs' patterns.
        arguments = [path for word in arguments for path in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
    capsys.readouterr()
    try:
        status = main(with_small_run(arguments))
    except SystemExit as stop:  # after --help
        status = stop.code
    output, errors = capsys.readouterr()
    assert status == 0, f"xlm {' '.join(arguments)}\n{errors}"
    if redirected_to:
        write(redirected_to, output)


def run_server(arguments, capsys):
    """Stop it as soon as it has given its page."""
    run_until_stopped = Server.run

    def run_for_one_request(server):
        with ThreadPoolExecutor() as pool:
            pool.submit(run_until_stopped, server)
            try:
                assert call(server.url)[0] == 200
            finally:
                server.stop()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "run", run_for_one_request)
        run_in_this_process([*arguments, "--port", "0"], capsys)


def run_in_two_processes(arguments):
    launcher = launch([*ALONE, "--nproc-per-node", 2], "-m", "xlm", *with_small_run(arguments))
    ((status, errors),) = finish(launcher)
    assert status == 0, errors


def run_in_shell(command):
    if command.startswith("python "):
        command = sys.executable + command.removeprefix("python")
    result = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, f"{command}\n{result.stderr}"


def assert_parses(command):
    arguments = xlm_arguments(words_of(command.removesuffix("&")))
    if arguments:
        assert build_parser(arguments).parse_args(arguments).command


def assert_is_a_benchmark(words):
    if words[1] == "-m":
        path = ROOT / words[2].replace(".", "/")
        assert path.with_suffix(".py").is_file() or (path / "__main__.py").is_file()
    else:
        assert (ROOT / words[1]).is_file()


def with_small_run(arguments):
    """Add flags to `xlm train` that make it quick. They win, since they come last."""
    if arguments[0] != "train" or {"--help", "--help-all"} & set(arguments):
        return arguments
    options = vars(build_parser(arguments).parse_args(arguments))
    extended = list(arguments)
    for name, value in small_run(options).items():
        if value is False:
            extended.append(flag(f"no_{name}"))
        else:
            extended += [flag(name), str(value)]
    return extended


def small_run(options):
    """Return the options that shrink a run to two updates of a narrow model on the CPU."""
    small = {"device": "cpu", "gpu": False, "compile": False}
    if options.get("re_training") not in (None, "auto"):
        return small | {"max_update": 3}  # one more than it has made

    # Calibrating takes seconds, since an untrained model writes until it is stopped.
    small |= {"max_update": 2, "calibrate": False}
    preset = Path(options.get("preset", ""))
    if preset.suffix == ".toml":
        options = tomllib.loads(preset.read_text("utf-8")) | options
    if "init" in options:
        return small

    small |= {"embed_dim": 16, "hidden_dim": 32, "heads": 2, "vocab_size": 400}
    if "batch_size" not in options:
        small["batch_tokens"] = 512
    return small
