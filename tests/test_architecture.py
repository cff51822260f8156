"""The core stays small, and never depends on a feature."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.freeze import write_files
from tests.support import ROOT, SPECK, as_flags

CORE = {"cli", "config", "data", "evaluation", "inference", "nn", "tasks", "text", "training"}
FEATURES = {path.parent.name for path in ROOT.glob("xlm/*/__init__.py")} - CORE
TASK_FEATURES = {"backtranslation", "classify", "prompted", "tables", "tag"}
MAY_NAME_FEATURES = ("xlm/cli/", "xlm/model.py", "xlm/__init__.py")

# Trains as `xlm train` does, and prints the files that are loaded and those that an update calls.
WATCHER = """
import json, sys
from xlm.cli import main
from xlm.training.trainer import Trainer

called, update = set(), Trainer._update

def watched(trainer):
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_filename))
    update(trainer)
    sys.setprofile(None)

Trainer._update = watched
assert main(sys.argv[1:]) == 0
loaded = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "xlm"]
print(json.dumps([loaded, sorted(called & {*loaded})]))
"""


def features_imported(source, lazily_too):
    """Lazily is within a function, or only for a type checker."""
    tree = ast.parse(source)
    names = set()
    for node in ast.walk(tree) if lazily_too else tree.body:
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("xlm.")} & FEATURES


def test_every_form_of_import_is_seen():
    source = "import xlm.check.base\nfrom xlm import report\ndef f():\n from xlm.sample import x"
    assert features_imported(source, lazily_too=False) == {"check", "report"}
    assert features_imported(source, lazily_too=True) == {"check", "report", "sample"}


@pytest.mark.parametrize("package", ["", *sorted(CORE | FEATURES)])
def test_the_core_imports_no_feature_and_no_feature_another_task(package):
    paths = list((ROOT / "xlm" / package).glob("*.py"))
    assert paths
    for path in paths:
        name = path.relative_to(ROOT).as_posix()
        found = features_imported(path.read_bytes(), not name.startswith(MAY_NAME_FEATURES))
        forbidden = TASK_FEATURES - {package} if package in FEATURES else FEATURES
        assert not found & forbidden, name


def run_python(*arguments, root=ROOT):
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": str(root)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_masked_run_loads_little_and_an_update_runs_through_few_files():
    Path("a.en").write_text("".join(f"The {n} dogs sleep here.\n" for n in range(50)))
    flags = as_flags(**SPECK, task="masked", train="a.en", max_update=2)
    loaded, called = json.loads(run_python("-c", WATCHER, "train", *flags))
    lines = sum(Path(path).read_bytes().count(b"\n") for path in loaded)
    assert 5_000 < lines <= 10_000
    assert 10 < len(called) <= 16, called


def test_without_the_task_features_the_core_resumes_a_released_run(tmp_path):
    ignored = shutil.ignore_patterns(*TASK_FEATURES, "__pycache__")
    registry = shutil.copytree(ROOT / "xlm", tmp_path / "copy/xlm", ignore=ignored) / "registry.py"
    entry = rf' *"\w+": \(\s*"({"|".join(TASK_FEATURES)})\.task:[^)]*\),\n'
    registry.write_text(re.sub(entry, "", registry.read_text()))
    shutil.copytree(ROOT / "tests/format1/runs/masked", "run")
    write_files()
    program = (
        "import xlm; print(xlm.__file__, xlm.registry.TASKS.keys());"
        "model = xlm.train(re_training='run', train='en,de=pairs.tsv', device='cpu');"
        "print(model.generate('big <mask>'), model.evaluate('en,de=pairs.tsv'))"
    )
    output = run_python("-c", program, root=tmp_path / "copy")
    assert output.startswith(str(tmp_path / "copy")) and "'table'" not in output
    assert "masked/de/perplexity" in output
