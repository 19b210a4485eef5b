from typing import Any, Literal

from chainstay.flow.fields import Columns, Text
from chainstay.flow.step import Step


class ReadTable(Step):
    """Reads a CSV, TSV, xlsx, JSON or JSON Lines file. Output: `rows`."""

    activity = "chainstay.read_table"
    effect = "none"
    reads_files = True
    outputs = ("rows",)

    type: Literal["read_table"] = "read_table"
    path: str
    """Relative to the worker's data folder, which a path made from data cannot leave."""
    sheet: Text | None = None
    """The sheet of a workbook."""
    columns: Columns = {}
    """Types for its columns: `string`, `integer`, `number`, `boolean` or `date`."""
    encoding: Text | None = None
    """Such as `cp1250` or `gbk`; by default it is detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of the columns whose own cells do not show it."""
    dates: Literal["dmy", "mdy"] | None = None
    """The order of day and month in the columns whose own cells do not show it."""
    totals: Literal["keep", "drop"] | None = None
    """Settles rows that may be totals or notes. By default a sure total is left out, and an unsure one refused."""
    hidden: Literal["keep", "drop"] | None = None
    """Whether to read the rows and columns that a sheet hides or filters out. By default they are left out."""

    def value(self, output: Any) -> Any:
        return output["rows"]
