"""Text with tables, as in TaBERT (Yin et al., 2020)."""

from xlm.tasks.table.task import TableLM, table_task

__all__ = ["TableLM", "table_task"]
