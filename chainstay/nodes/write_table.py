from typing import Any, Literal

from chainstay.flow.step import Step


class WriteTable(Step):
    """Writes a CSV, TSV, xlsx, JSON or JSON Lines file, atomically. Output: `path`."""

    activity = "chainstay.write_table"
    outputs = ("path",)

    type: Literal["write_table"] = "write_table"
    path: str
    """Relative to the worker's data folder, which a path made from data cannot leave."""
    rows: str | list[Any]
    """A table or list."""

    def value(self, output: Any) -> Any:
        return output["path"]
