"""Parquet as JSON Lines, through pyarrow, with the names of Hugging Face's class labels."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xlm.errors import DataError, require
from xlm.textfile import open_bytes

# In characters, as for a line of JSON Lines.
_LONGEST_ROW = 20_000_000
# What is decoded at once. It is few rows, since one may be a whole web page or a book.
_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 24
# What pyarrow raises for a value that Python has no type for, and for a damaged file.
_ARROW_ERRORS = (ValueError, OverflowError, NotImplementedError, KeyError)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", f"reading {path}", "parquet", DataError)
    with open_bytes(path) as file:
        try:
            yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except _ARROW_ERRORS as error:
            raise DataError(f"{path} is damaged or cut short: {error}") from None


def parquet_lines(path: Path, fields: Sequence[str], names_labels: bool) -> Iterator[str]:
    """Yield each row. Only the columns of `fields` are decoded, once those are known."""
    with _opened(path) as table:
        features = _features(table) if names_labels else {}
        labelled = [name for name, feature in features.items() if _class_names(feature)]
        for number, row in enumerate(_rows(table, fields), start=1):
            for name in labelled:
                if name in row:
                    row[name] = _with_names(row[name], features[name])
            line = json.dumps(row, default=_as_text, ensure_ascii=False)
            if len(line) > _LONGEST_ROW:
                raise DataError(
                    f"{path}, row {number}: over {_LONGEST_ROW:,} characters. Split it into "
                    "several rows, or leave it out."
                )
            # The line will be normalised, which could put an accent on the n of an escaped break.
            if "\\" in line and not unicodedata.is_normalized("NFC", line):
                line = json.dumps(row, default=_as_text)
            yield line


def _rows(table: Any, fields: Sequence[str]) -> Iterator[dict[str, Any]]:
    columns = _wanted_columns(table, fields)
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        fitting_rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        rows = max(1, min(_BATCH_ROWS, fitting_rows))
        for batch in table.iter_batches(rows, [index], columns, use_threads=False):
            yield from _records(batch.schema.names, batch.columns)


def _wanted_columns(table: Any, fields: Sequence[str]) -> list[str]:
    """Return paths such as translation.en, without those of pictures and sound."""
    leaves = [table.schema.column(index) for index in range(len(table.schema))]
    media = set()
    for leaf in leaves:
        # Hugging Face stores them as {bytes, path}.
        is_binary = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        if is_binary and leaf.path.endswith(".bytes"):
            media.update([leaf.path, leaf.path.removesuffix("bytes") + "path"])
    columns = [leaf.path for leaf in leaves if leaf.path not in media]
    # A field is called OUTER.INNER only while another column has its name, so that one must stay.
    if any("." in field for field in fields):
        return columns
    wanted = [column for column in columns if not set(fields).isdisjoint(column.split("."))]
    return wanted or columns


def _records(names: Sequence[str], columns: Sequence[Any]) -> list[dict[str, Any]]:
    rows = zip(*map(_values, columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _values(column: Any) -> list[Any]:
    """A value that Python has no type for, such as a time in nanoseconds, spoils no other."""
    try:
        return list(column.to_pylist())
    except _ARROW_ERRORS:
        if str(column.type).startswith("struct"):
            return _records([field.name for field in column.type], column.flatten())
        return [_value(scalar) for scalar in column]


def _value(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except _ARROW_ERRORS:
        pass
    try:
        return scalar.cast("string").as_py()
    except _ARROW_ERRORS:
        return None


def _as_text(value: object) -> str | None:
    """Some writers store text as bytes. Dates and decimals become text too."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeError:
        return None


# Class labels


def class_names(path: Path) -> set[str]:
    """Return the names of all of a file's class labels."""
    with _opened(path) as table:
        return _class_names(_features(table))


def _features(table: Any) -> dict[str, Any]:
    """Return Hugging Face's description of each column, if the file has one."""
    metadata = table.schema_arrow.metadata or {}
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _class_names(feature: Any) -> set[str]:
    if isinstance(feature, dict):
        if feature.get("_type") == "ClassLabel":
            return set(map(str, feature.get("names") or ()))
        feature = list(feature.values())
    names: set[str] = set()
    if isinstance(feature, list):
        for inner in feature:
            names |= _class_names(inner)
    return names


def _with_names(value: Any, feature: Any) -> Any:
    """Replace class labels by their names, at any depth. -1 stands for no label."""
    # A sequence is described as [FEATURE], or as {"_type": "Sequence", "feature": FEATURE}.
    if isinstance(feature, list) and feature:
        return _with_names(value, feature[0])
    if not isinstance(feature, dict):
        return value
    if "_type" in feature and "feature" in feature:
        return _with_names(value, feature["feature"])

    if isinstance(value, list):
        return [_with_names(item, feature) for item in value]
    if isinstance(value, dict):
        return {name: _with_names(item, feature.get(name)) for name, item in value.items()}
    names = feature.get("names")
    if not isinstance(value, int) or not names or value >= len(names):
        return value
    return names[value] if value >= 0 else None
