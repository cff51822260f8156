"""An installed xlm is whole. The other tests run in the checkout, where nothing can be missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT
from xlm.config.presets import shipped_names


def files_in(folder):
    paths = [path for path in Path(folder).rglob("*") if "__pycache__" not in path.parts]
    return {path.relative_to(folder) for path in paths if path.is_file()}


def test_a_build_has_every_module_and_preset_and_finds_them():
    # Building writes beside the sources, so it gets a copy of them.
    for folder in ("xlm", "options"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, name)
    # This step gathers what a wheel packs, and needs no network.
    build = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", "built"]
    subprocess.run(build, check=True, capture_output=True)

    presets = {"presets" / path for path in files_in("options") if path.suffix == ".toml"}
    assert files_in("built/xlm") == files_in("xlm") | presets

    program = "from xlm.config import presets; print(presets.__file__, *presets.shipped_names())"
    environment = os.environ | {"PYTHONPATH": ""}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd="built", env=environment, text=True
    )
    assert printed.split() == [str(Path("built/xlm/config/presets.py").resolve()), *shipped_names()]
