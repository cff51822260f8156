"""Writers leave a whole file or none, whatever else happens meanwhile."""

import errno
import os
import stat
from pathlib import Path

import pytest

import xlm
from tests.support import snapshot, write
from xlm.atomic import replacing, replacing_together, write_text

LEFTOVER = ".{}.0123456789abcdef.partial"


def test_two_writers_of_one_file_leave_one_whole_file():
    path = Path("out.txt")
    with replacing(path) as slower:
        slower.write(b"the first ")
        slower.flush()
        write_text(path, "the second writer's longer text")
        assert path.read_text() == "the second writer's longer text"
        slower.write(b"writer's")
    assert snapshot(".") == {path: b"the first writer's"}


def test_a_killed_writers_file_goes_and_another_programs_stays():
    write(LEFTOVER.format("out.txt"), "killed")
    download = write(".out.txt.zip.partial", "a download")
    write_text(Path("out.txt"), "new")
    assert set(snapshot(".")) == {Path("out.txt"), Path(download)}


def test_a_run_removes_leftovers_but_not_the_output_of_a_running_command(train):
    for name in ("checkpoint_7.pt", "out.txt"):
        write(Path("checkpoints", LEFTOVER.format(name)), "killed")
    write("checkpoints/.vocab.txt.partial", "of an earlier version")
    with replacing(Path("checkpoints/live.txt")) as file:
        file.write(b"whole")
        train(max_update=1)
    assert Path("checkpoints/live.txt").read_text() == "whole"
    assert not list(Path("checkpoints").glob(".*partial"))


def test_the_longest_name_can_be_written():
    write_text(Path("語" * 85), "text")
    assert Path("語" * 85).read_text() == "text"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o755])
def test_a_replaced_file_keeps_its_mode(mode):
    path = Path(write("out.txt", "old"))
    path.chmod(mode)
    write_text(path, "new")
    assert stat.S_IMODE(path.stat().st_mode) == mode


def fail_at_call(monkeypatch, owner, name, number):
    """Make one call of a function fail as on a full disk."""
    function = getattr(owner, name)
    calls = []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return function(*arguments)

    monkeypatch.setattr(owner, name, failing)


def replace_three(folder, **settings):
    with replacing_together(Path(folder), **settings) as files:
        files.remove("outdated")
        for name in "abc":
            files.open(name).write(b"new")


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize(("owner", "step"), [(os, "fsync"), (Path, "replace")])
def test_several_files_are_replaced_together_or_not_at_all(monkeypatch, owner, step, number):
    for name in ("a", "c", "outdated"):
        write(f"out/{name}", "old")
    before = snapshot("out")
    fail_at_call(monkeypatch, owner, step, number)
    with pytest.raises(xlm.StorageError, match="Free some space"):
        replace_three("out")
    assert snapshot("out") == before
    replace_three("out")
    assert snapshot("out") == {Path("out", name): b"new" for name in "abc"}


def test_the_slower_of_two_writers_of_a_new_folder_is_refused():
    def race():
        with replacing_together(Path("out"), overwrite=False) as files:
            files.open("z").write(b"slower")
            files.open("c").write(b"slower")
            replace_three("out", overwrite=False)

    with pytest.raises(xlm.StorageError, match="another command has written"):
        race()
    assert snapshot("out") == {Path("out", name): b"new" for name in "abc"}


@pytest.mark.parametrize("number", [1, 2, 3])
def test_clean_on_a_full_disk_leaves_nothing_and_can_be_run_again(cli, corpus, monkeypatch, number):
    fail_at_call(monkeypatch, os, "fsync", number)
    status, _, message = cli("clean", corpus, "--output", "new/out")
    assert status == 2 and "Free some space" in message
    assert not Path("new").exists()
    assert cli("clean", corpus, "--output", "new/out")[0] == 0
    assert len(snapshot("new")) == 3
