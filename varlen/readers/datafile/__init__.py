"""Data files as map-style data sets: JSON Lines, JSON, CSV, TSV, Parquet and plain text."""

from varlen.readers.datafile.dataset import DataFile
from varlen.readers.datafile.rows import DataError

__all__ = ["DataError", "DataFile"]
