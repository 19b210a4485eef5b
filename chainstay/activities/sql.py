"""Runs a query over tables of the run."""

import asyncio
import time
from typing import Any

from temporalio import activity

from chainstay import limits
from chainstay.clients.sql.client import DuckDB
from chainstay.clients.sql.query import InputTable, Query
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import Call, CallContext
from chainstay.errors import ChainstayError
from chainstay.json_values import digest, is_list, kind_of
from chainstay.nodes.sql import Sql
from chainstay.protocol.batch import Batch, BatchResult
from chainstay.storage.values import Table, serialise


@activity.defn(name=Sql.activity)
@translates_errors
async def sql(batch: Batch) -> BatchResult:
    return await run_batch(batch, prepare)


async def prepare(step: Sql, context: CallContext) -> Call:
    given = await context.render({"tables": step.tables, "params": step.params})
    for name, rows in given["tables"].items():
        if not is_list(rows):
            raise ChainstayError("template", f"`tables.{name}` gave {kind_of(rows)}, not a table or a list.")
    if context.secrets.named_in([step.tables, step.params]):
        raise ChainstayError(
            "blocked", "A query's rows are recorded, so write a credential's ${NAME} where it is used."
        )

    async def send() -> dict[str, Any]:
        seed = digest(serialise([context.batch.run.id, step.id, context.scope.get("row")])[0])
        query = Query(step.query, seed, now=time.time())
        rows = await context.redacted.through(lambda given, _: _select(step, query, given, context), given)
        return {"rows": await context.values.table(rows)}

    return Call(send, given, write=False, audited=False, timed=False)


async def _select(step: Sql, query: Query, given: dict[str, Any], context: CallContext) -> Table:
    tables = {name: await _source(rows) for name, rows in given["tables"].items()}
    seconds = step.timeout or limits.SQL_SECONDS
    async with context.client(DuckDB).select(query, tables, InputTable.of([given["params"]]), seconds) as result:
        table = await context.values.table_of_pages(result.pages(), result.columns)
    for note in result.notes:
        context.note(note)
    return table


async def _source(rows: Any) -> InputTable:
    if isinstance(rows, Table):
        return InputTable(await asyncio.to_thread(getattr, rows, "columns"), rows.raw_pages())
    return InputTable.of(rows)
