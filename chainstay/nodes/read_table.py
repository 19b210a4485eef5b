from typing import Any, Literal

from chainstay.flow.fields import Text
from chainstay.flow.step import Step


class ReadTable(Step):
    """Reads a CSV, TSV, xlsx, JSON or JSON Lines file. Output: `rows`."""

    activity = "read_table"
    outputs = ("rows",)

    type: Literal["read_table"] = "read_table"
    path: str
    """Relative to the worker's data folder, which a path made from data cannot leave."""
    sheet: Text | None = None
    """The sheet of a workbook."""

    def value(self, output: Any) -> Any:
        return output["rows"]
