import re
from typing import Any, Literal

from pydantic import field_validator

from chainstay import limits
from chainstay.flow.step import Step


class Sql(Step):
    """Runs one SELECT over tables of the run, on DuckDB, for 60 s unless `timeout` says otherwise. Output: `rows`."""

    activity = "chainstay.sql"
    effect = "none"
    default_timeout = limits.SQL_SECONDS
    outputs = ("rows",)
    verbatim = ("query",)

    type: Literal["sql"] = "sql"
    tables: dict[str, str | list[Any]] = {}
    """Tables or lists, by the names that the query uses."""
    query: str
    """It is never a template."""
    params: dict[str, Any] = {}
    """Values, which the query reads as `$NAME`."""

    @field_validator("tables", "params")
    @classmethod
    def _plain_names(cls, named: dict[str, Any]) -> dict[str, Any]:
        seen: dict[str, str] = {}
        for name in named:
            if not re.fullmatch(r"[^\W\d]\w*", name):
                raise ValueError(f"{name!r} is no name for SQL; use letters, digits and `_`, and start with a letter")
            if seen.setdefault(name.lower(), name) != name:
                raise ValueError(f"{seen[name.lower()]!r} and {name!r} are one name to SQL, which ignores case")
        return named

    def value(self, output: Any) -> Any:
        return output["rows"]
