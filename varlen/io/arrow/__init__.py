"""Arrow tables, read by column. pyarrow is never imported here before the caller has handed over one of its objects."""

from varlen.io.arrow.table import ArrowTable, Numbers, RowBatch

__all__ = ["ArrowTable", "Numbers", "RowBatch"]
