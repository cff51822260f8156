"""Backward compatibility: names from the first release that xlm itself does not use."""

from collections.abc import Iterator
from typing import Any

from xlm import registry
from xlm.data.formats import DataFormat

# Each flag, and the built-in task whose data format it stands for.
_READS = {
    "reads_pairs": "translation",
    "reads_labels": "classify",
    "reads_records": "prompted",
    "reads_tables": "table",
}


class ReleasedTask:
    """A subclass that sets a `reads_*` flag gets that task's data format and options."""

    reads_pairs = reads_labels = reads_records = reads_tables = False

    def __init_subclass__(cls: Any, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        if vars(cls).keys() & _READS:
            tasks = [
                registry.get_model(task) for flag, task in _READS.items() if getattr(cls, flag)
            ]
            data = type("Data", tuple(task.data for task in tasks) or (DataFormat,), {})
            cls.data_format = staticmethod(lambda: data)
            if tasks and "Options" not in vars(cls):
                cls.Options = tasks[-1].Options
        for flag, task in _READS.items():
            if f"{cls.__module__}:{cls.__name__}" == f"xlm.{registry.TASKS.get(task, [''])[0]}":
                setattr(cls, flag, True)


class ReleasedCorpus:
    def encoded(self, layout: str) -> Iterator[tuple[str, Any]]:
        raise NotImplementedError

    def labelled(self) -> Iterator[Any]:
        return (rows for _, rows in self.encoded("labelled"))

    def templated(self) -> Iterator[tuple[str, Any]]:
        return self.encoded("records")

    def sheets(self) -> Iterator[tuple[str, Any]]:
        return self.encoded("sheets")
