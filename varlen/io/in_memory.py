"""Tables in memory, of pyarrow or pandas, as samples."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from varlen.io.arrow import ArrowTable

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, name, ()) for name in classes))


def is_table(value: object) -> bool:
    """Whether indexing or iterating over `value` would give its columns, and not its samples."""
    return is_instance(value, "pyarrow", "Table", "RecordBatch") or is_instance(value, "pandas", "DataFrame")


def pandas_rows(frame: pd.DataFrame | pd.Series, indices: Sequence[int]) -> list[object]:
    """Rows by position, whatever their labels. NaN is None, except in a column of floats, where it is a number."""
    import pandas as pd

    def values(column: pd.Series) -> list[object]:
        floats = isinstance(column.dtype, np.dtype) and column.dtype.kind == "f"
        return [None if gap and not floats else value for value, gap in zip(column.tolist(), column.isna().tolist())]

    rows = frame.take(list(indices))
    if isinstance(rows, pd.Series):
        return values(rows)
    columns = {name: values(column) for name, column in rows.items()}
    return [{name: column[at] for name, column in columns.items()} for at in range(len(rows))]


def all_rows(table: pa.Table | pa.RecordBatch | pd.DataFrame) -> Sequence[object]:
    rows = range(len(table))
    return pandas_rows(table, rows) if is_instance(table, "pandas", "DataFrame") else ArrowTable(table).fetch(rows)
