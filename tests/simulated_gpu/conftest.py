import contextlib

import pytest

from tests.simulated_gpu.runs import write_files


@pytest.fixture(scope="session")
def data_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with contextlib.chdir(folder):
        write_files()
    return folder


@pytest.fixture
def in_data_folder(data_folder, monkeypatch):
    """The runs name their files, and each other, relative to it."""
    monkeypatch.chdir(data_folder)
