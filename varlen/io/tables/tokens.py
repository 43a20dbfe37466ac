"""Token files as rows of a `DataFile`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from varlen.errors import DataError
from varlen.io.files import File
from varlen.io.tables.rows import ReadOptions, Row
from varlen.io.tables.storage import Rows
from varlen.io.tokens.formats import read_tokens
from varlen.io.tokens.table import COLUMN, TokenTable


class TokenRows(Rows):
    """A row for each document, from row `first` of `table` on."""

    def __init__(self, file: File, options: ReadOptions) -> None:
        self.table, self.first = read_tokens(file, options.dtype, options.separator), 0
        self.file, self._size = self.table.files[0].file, self.table.size

    def __len__(self) -> int:
        return self._size

    def rows(self, indices: Sequence[int]) -> list[object]:
        return [Row({COLUMN: ids}) for ids in self.table.documents(self.first + np.array(indices, np.int64))]


def joined_tokens(files: Sequence[Rows]) -> TokenTable | None:
    """Make token files share one table, and return it. None for files of other formats."""
    shards = [file for file in files if isinstance(file, TokenRows)]
    if not shards:
        return None
    if others := [rows.file.name for rows in files if not isinstance(rows, TokenRows)]:
        raise DataError(
            "this is listed with token files, and is none. Use a glob that matches only them", path=others[0]
        )
    table, first = TokenTable.joined([shard.table for shard in shards]), 0
    for shard in shards:
        shard.table, shard.first = table, first
        first += len(shard)
    return table
