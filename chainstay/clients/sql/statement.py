"""What a query's text shows before it runs, and DuckDB's errors in the user's terms."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import duckdb

from chainstay.clients.sql.column_types import Origins
from chainstay.errors import ChainstayError, suggest
from chainstay.json_values import shorten

Node = dict[str, Any]
_CHANGES = re.compile(r"(INSERT|UPDATE|DELETE|MERGE|COPY)\w*_NODE")
_NUMBER_TYPE = re.compile(r"(?i)u?(tiny|small|big|huge)?int(eger|\d*)|decimal|numeric|double|float\d*|real")
_UUIDS = {"uuid", "uuidv4", "uuidv7", "gen_random_uuid"}
_REPLACING = ("replace", "regexp_replace", "translate")
_ONE_SELECT = "`query` must be one SELECT."
_MESSAGE_CHARACTERS = 1000
_HINTS = {
    r"Parser Error.*(\{\{|\$\{)": "A query is never a template. Give the value in `params`, and read it as $NAME.",
    r"Permission Error|requires the extension|exists in the \w+ extension": "A query reaches only its `tables`.",
    r"UNION\(": 'A column has values that read alike, such as 1 and "1". Say which you mean: COLUMN::TEXT.',
    r"Binder Error.*mixed": "A column has values of several types. For numbers: try_cast(COLUMN AS DECIMAL(38, 2)).",
    r"(No function matches|Cannot compare|Cannot mix)[^\n]*VARCHAR": "Text stays text, and so does a CSV cell. "
    "Give the column a type with `columns`, or cast it.",
}


class Statement:
    """One SELECT that names only the given tables and parameters. Anything else is refused."""

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, text: str, tables: Iterable[str], params: Iterable[str]
    ) -> None:
        self._connection = connection
        statements = connection.extract_statements(text)
        if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
            pivots = re.search(r"(?i)\bpivot\b", text)
            raise _refused(_ONE_SELECT + " A PIVOT must list its values: ON COLUMN IN ('a', 'b')." * bool(pivots))
        [(tree,)] = connection.execute("SELECT json_serialize_sql($1)", [text]).fetchall()
        self._nodes = list(_walk(json.loads(tree)))
        if self._nodes[0]["error"] or any(_CHANGES.fullmatch(str(node.get("type"))) for node in self._nodes):
            raise _refused(_ONE_SELECT)
        self._functions = {node["function_name"].lower() for node in self._nodes if "function_name" in node}
        for name in sorted(self._functions & _UUIDS):
            raise _refused(
                f"A retry would not recognise rows that hold {name}(). Make the key from the row: md5(email)."
            )
        ctes = [each["key"] for node in self._nodes if "cte_map" in node for each in node["cte_map"]["map"]]
        read = [node["table_name"] for node in self._nodes if node.get("type") == "BASE_TABLE"]
        _check_names(read, [*tables, *ctes], "`tables` has no", "tables")
        _check_names(statements[0].named_parameters, list(params), "`params` has no", "parameters")

    def aggregates(self) -> bool:
        """Whether it calls an aggregate function."""
        listed = "SELECT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'"
        return not self._functions.isdisjoint(name for (name,) in self._connection.execute(listed).fetchall())

    def unnested(self) -> set[str]:
        """The columns that it reads as lists, in lower case."""
        return {name for node in self._nodes if node.get("function_name") == "unnest" for name in _columns_in(node)}

    def check_casts(self, origins: Origins) -> None:
        """DuckDB would read `1.250` as a little over one, whatever the rest of its column says."""
        for node in self._nodes:
            if node.get("class") != "CAST" or not _NUMBER_TYPE.fullmatch(node["type_expr"].get("type_name", "")):
                continue
            if any(each.get("function_name") in _REPLACING for each in _walk(node)):
                continue  # The author has seen to its marks.
            for name in _columns_in(node):
                for text in origins.cells.get(name, {}).values():
                    if text.notation.decimal != "." and re.search(r"^\D*\d{1,3}\.\d{3}\D*$", text):
                        raise _refused(
                            f"The column {name!r} has cells such as {text}, which a cast may misread. "
                            f"Convert it when its file is read, with `columns: {{{text.notation.column}: number}}`."
                        )


def explain(error: duckdb.Error, text: str) -> ChainstayError:
    said = re.sub(r"ENUM\('.*?'#mixed \d+'\)", "mixed", str(error), flags=re.DOTALL)
    message = shorten(re.split(r"\n\s*(?:LINE \d+:|Candidate functions:)", said)[0].strip(), _MESSAGE_CHARACTERS)
    line = re.search(r"\nLINE (\d+):", said)
    shown = text.split("\n")[int(line[1]) - 1 :][:1] if line else []
    place = f"Line {line[1]} of the query: " if line and shown else ""
    hint = next((hint for sign, hint in _HINTS.items() if re.search(sign, "".join([message, *shown]), re.DOTALL)), "")
    return _refused(f"{place}{' '.join(message.split()).rstrip('.!')}. {hint}".rstrip())


def _refused(message: str) -> ChainstayError:
    return ChainstayError("sql_error", message)


def _check_names(used: Iterable[str], known: list[str], lacking: str, noun: str) -> None:
    lower = {name.lower() for name in known}
    for name in sorted(used):
        if name.lower() not in lower:
            raise _refused(f"{lacking} {name!r}, which the query reads. {suggest(name, known, noun)}")


def _columns_in(node: Node) -> Iterator[str]:
    return (each["column_names"][-1].lower() for each in _walk(node) if each.get("class") == "COLUMN_REF")


def _walk(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
    for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _walk(item)
