"""metrics.jsonl, kept in step with the checkpoints so that no row is torn or repeated."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

from xlm.atomic import replacing, writing_to

METRICS = "metrics.jsonl"


class MetricsFile:
    def __init__(self, folder: Path, history: bytes) -> None:
        self._path = folder / METRICS
        self._size, self._checksum = len(history), zlib.crc32(history)
        with replacing(self._path) as file:
            file.write(history)

    @property
    def mark(self) -> list[int]:
        """Stored in a checkpoint, it picks out the rows that were written before it."""
        return [self._size, self._checksum]

    @staticmethod
    def history(folder: Path, mark: list[int]) -> bytes:
        """The rows up to `mark`, or none if the folder's file belongs to another run."""
        try:
            rows = (folder / METRICS).read_bytes()[: mark[0]]
        except OSError:
            return b""
        return rows if zlib.crc32(rows) == mark[1] else b""

    def append(self, row: Mapping[str, float]) -> None:
        line = (json.dumps(row, allow_nan=False) + "\n").encode()
        with writing_to(self._path), self._path.open("ab", buffering=0) as file:
            try:
                written = 0
                while written < len(line):  # more than once only as the disk fills up
                    written += file.write(line[written:])
            except OSError:
                file.truncate(self._size)
                raise
        self._size, self._checksum = self._size + len(line), zlib.crc32(line, self._checksum)
