"""Data files as map-style data sets: JSON Lines, JSON, CSV, TSV, Parquet, Arrow, CoNLL and plain text."""

from varlen.io.tables.dataset import DataFile
from varlen.io.tables.rows import DataError

__all__ = ["DataError", "DataFile"]
