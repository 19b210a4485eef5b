"""Queries on the DuckDB client, with no run around them."""

from chainstay.clients.sql.query import InputTable, Query
from chainstay.flow.table_pages import decode


async def select(database, text, /, params=None, seconds=30, seed="", **tables):
    sources = {name: InputTable.of(rows) for name, rows in tables.items()}
    async with database.select(
        Query(text, seed, 1_800_000_000), sources, InputTable.of([params or {}]), seconds
    ) as result:
        return [row async for page, _ in result.pages() for row in decode(page)]
