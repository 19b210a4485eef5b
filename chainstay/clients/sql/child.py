"""The process that runs queries, each in a database of its own. It ends with the worker, or at its memory limit."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

import duckdb
import psutil

from chainstay.clients.sql.database import Database
from chainstay.clients.sql.failed_rows import FailedRows
from chainstay.clients.sql.query import OUT_OF_MEMORY, Query, frame, out_of_memory
from chainstay.clients.sql.results import result_rows
from chainstay.clients.sql.statement import Statement, explain
from chainstay.errors import ChainstayError
from chainstay.flow.rows import ordered_columns
from chainstay.flow.table_pages import encode_pages
from chainstay.json_values import dumps, loads

_NICENESS = 5
_WATCH_SECONDS = 0.1
Tables = dict[str | None, tuple[list[str], list[bytes]]]
"""Each table's columns and pages. The one without a name holds the parameters."""


def _watch(parent: int, memory: int) -> None:
    """DuckDB's own limit leaves out long texts, lists, and the pages that are still to be loaded."""
    process = psutil.Process()
    while os.getppid() == parent:
        if process.memory_info().rss > memory:
            os._exit(OUT_OF_MEMORY)
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _read_request(requests: BinaryIO) -> tuple[bytes, Any, Tables]:
    tables: Tables = {}
    pages: list[bytes] = []
    while header := requests.readline():
        kind, size = header.split()
        content = requests.read(int(size))
        if kind == b"table":
            name, columns = loads(content)
            tables[name] = (columns, pages := [])
        elif kind == b"page":
            pages.append(content)
        else:
            return kind, loads(content), tables
    sys.exit()


def _select(database: Database, query: Query, tables: Tables) -> Iterator[bytes]:
    params = database.set_params(tables.pop(None)[1])
    statement = Statement(database.connection, query.text, map(str, tables), params)
    database.lists = statement.unnested()
    for name, (columns, pages) in tables.items():
        database.load(str(name), columns, pages)
    statement.check_casts(database.origins)
    database.run(query)
    failed = FailedRows(database, query, statement)
    names, rows = result_rows(database, failed)
    met = dict.fromkeys(names)
    for content, count in encode_pages(rows, met):
        yield frame(b"page", b"%d\n%b" % (count, content))
    yield frame(b"done", dumps({"columns": ordered_columns(list(met)), "notes": failed.notes()}))


def _answer(database: Database, requests: BinaryIO, memory: int) -> Iterator[bytes]:
    kind, request, tables = _read_request(requests)
    try:
        if kind == b"check":
            Statement(database.connection, *request)
            yield frame(b"done")
        else:
            yield from _select(database, Query(*request), tables)
        return
    except (duckdb.OutOfMemoryException, MemoryError):
        failure = out_of_memory(memory)
    except duckdb.Error as error:
        failure = explain(error, request[0])
    except RecursionError:
        failure = ChainstayError("too_large", "The query or its result is nested too deeply. Flatten it.")
    except ChainstayError as error:
        failure = error
    except Exception as error:
        failure = ChainstayError("internal", f"{type(error).__name__}: {error}")
    yield frame(b"error", dumps([failure.code, failure.message]))


def main(parent: int, memory: int) -> None:
    threading.Thread(target=_watch, args=(parent, memory), daemon=True).start()
    os.nice(_NICENESS)  # A heavy query must leave the worker time for its heartbeats.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A query can have DuckDB log to standard output.
    replies.write(frame(b"ready"))
    replies.flush()
    while True:
        database = Database(memory)
        with database.connection:
            for reply in _answer(database, sys.stdin.buffer, memory):
                replies.write(reply)
                replies.flush()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
