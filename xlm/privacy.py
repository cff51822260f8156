"""Who may read what is made from a user's files: nobody who cannot read those files."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Readers:
    """A limit on a file's permissions. It takes some away, and never adds any."""

    mask: int  # the permission bits that may be set
    group: int | None = None  # the only group that the group's bits may stand for

    @staticmethod
    def of(sources: Iterable[Path], destination: Path) -> "Readers":
        """Return who can read all of the `sources`, for writing in the folder `destination`."""
        # A private folder around both, such as a home, guards what is written just as well.
        folder = Path(os.path.realpath(destination))
        around_destination = {folder, *folder.parents}
        # What a reader must get past, with the bits that let in everyone, and the group.
        gates = {}
        for source in sources:
            file = Path(os.path.realpath(source))
            gates[file] = (stat.S_IROTH, stat.S_IRGRP)
            for parent in set(file.parents) - around_destination:
                gates[parent] = (stat.S_IXOTH, stat.S_IXGRP)

        groups = set()
        for path, (everyone_bit, group_bit) in gates.items():
            try:
                status = path.stat()
            except OSError:  # reading it will report that
                continue
            if status.st_mode & everyone_bit:
                continue
            if not status.st_mode & group_bit:
                return OWNER
            groups.add(status.st_gid)
        if not groups:
            return EVERYONE
        if len(groups) > 1:
            return OWNER
        return Readers(stat.S_IRWXU | stat.S_IRWXG, groups.pop())

    def restrict(self, path: Path) -> None:
        """Take from a file or a folder the permissions that go beyond these readers."""
        if self == EVERYONE:
            return
        status = path.stat()
        mode = stat.S_IMODE(status.st_mode)
        allowed = mode & self.mask
        if self.group is not None and not give_to_group(path, self.group):
            allowed &= ~stat.S_IRWXG
        if allowed != mode:
            set_mode(path, allowed)


EVERYONE = Readers(0o777)
OWNER = Readers(stat.S_IRWXU)


def copy_permissions(original: Path, new: Path) -> None:
    """Give a file the mode and the group of the one that it is to replace."""
    status = original.stat()
    mode = stat.S_IMODE(status.st_mode) & EVERYONE.mask
    if not give_to_group(new, status.st_gid):
        # The members of its present group were "others" to the original.
        others_bits = mode & stat.S_IRWXO
        mode = (mode & ~stat.S_IRWXG) | (others_bits << 3)
    set_mode(new, mode)


def give_to_group(path: Path, group: int) -> bool:
    """Return whether that worked: a user can give files only to a group that they are in."""
    if sys.platform != "win32" and path.stat().st_gid != group:
        with suppress(OSError):
            os.chown(path, -1, group)
    return path.stat().st_gid == group


def set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # a memory stick or a mounted drive may have no modes
        path.chmod(mode)
