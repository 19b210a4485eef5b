from typing import Any, Literal

from chainstay.flow.fields import Columns, Text
from chainstay.flow.step import CallStep


class ReadTable(CallStep):
    """Reads a CSV, TSV, xlsx, JSON or JSON Lines file. Output: `rows`.

    With `for_each` it reads a file for each row, and gives the rows of them all.
    """

    activity = "chainstay.read_table"
    effect = "none"
    reads_files = True
    outputs = ("rows",)
    refused = ("select", "first_only", "once", "fail_when", "repeat", "rows_per_call")

    type: Literal["read_table"] = "read_table"
    path: str
    """Relative to the worker's data folder, which a path made from data cannot leave. Its file name may hold `*`."""
    file_column: Text | None = None
    """A column to add, with the name of the file that each row is from."""
    mode: Literal["merge", "replace", "append"] = "replace"
    """With `for_each`, a file's rows take the place of the row that names it, unless this says otherwise."""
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
