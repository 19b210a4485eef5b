"""Table files: CSV, TSV, xlsx, JSON and JSON Lines."""

from chainstay.clients.tables.files import check_format
from chainstay.clients.tables.reading import read_rows
from chainstay.clients.tables.writing import write_rows

__all__ = ["check_format", "read_rows", "write_rows"]
