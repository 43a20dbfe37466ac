"""Data files as map-style data sets: JSON Lines, JSON, CSV, TSV, Parquet, Arrow, CoNLL and plain text."""

from varlen.errors import DataError
from varlen.io.tables.dataset import DataFile

__all__ = ["DataError", "DataFile"]
