"""flows/new_customers.yaml, unchanged, against mcp-server-sqlite."""

import json
import os
import random
import sqlite3
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook

from tests.support import pypi

FLOW = Path(__file__).parents[2] / "flows" / "new_customers.yaml"


def people(rng):
    """The truth, which the sheet then garbles: each customer's name, region and revenue in cents."""
    names = ["Zoë Müller", "Pat O'Brien", "'); DROP TABLE customers; --", "{{ 1 + 1 }}", "1984", None]
    return {
        f"o'c{number}@example.org": (rng.choice(names), rng.choice(["NORTH", "SOUTH", None]), rng.randrange(10**7))
        for number in range(260)
    }


def write_sheet(path, truth, rng):
    def messy(text):
        if text and text.isdigit():
            return int(text)
        return text and rng.choice(["", " "]) + text.replace(" ", rng.choice([" ", "   "])) + rng.choice(["", "  "])

    older, newer = [["Nobody", "not an address", "North", 5], [None] * 4], []
    for email, (name, region, cents) in truth.items():
        amount = rng.choice([cents / 100, f"{cents / 100:,.2f}"])
        newer.append([messy(name), messy(rng.choice([email, email.upper()])), messy(region and region.title()), amount])
        if rng.random() < 0.3:
            older.append([name and "Old name", messy(email), region and "West", 1])
        elif rng.random() < 0.3:
            newer.append([None, email, " ", None])
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([["Customers"], [], ["Name", "Email", "Region", "Revenue"], *older, *newer]):
            sheet.write_row(number, 0, row)


@pytest.mark.timeout(600)
async def test_the_totals_match_and_each_new_customer_is_written_once(idle_project):
    folder, rng = idle_project.directory, random.Random(0)
    truth = people(rng)
    known = set(rng.sample(sorted(truth), 50))
    write_sheet(folder / "customers.xlsx", truth, rng)
    with closing(sqlite3.connect(folder / "crm.db")) as crm, crm:
        crm.execute("create table customers (id integer primary key, email text, name text, region text)")
        crm.executemany("insert into customers (email) values (?)", [(email,) for email in known])
    # In place of uvx, the same pinned packages from the tests' own environment.
    (folder / "uvx").write_text(f'#!/bin/sh\nshift 5\nexec {pypi.program("mcp-server-sqlite", "sqlite")} "$@"\n')
    (folder / "uvx").chmod(0o755)

    def run():
        done = idle_project.cli("run", FLOW, "--yes", env={"PATH": f"{folder}:{os.environ['PATH']}"})
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    expected = [["region", "customers", "new", "revenue"]]
    for region in ("NORTH", "SOUTH", None):
        here = {email: cents for email, (_, at, cents) in truth.items() if at == region}
        revenue = float(Fraction(sum(here.values()), 100))
        expected.append([region or "UNKNOWN", len(here), len(here.keys() - known), revenue])
    assert run()["added"] == 210
    assert (
        CalamineWorkbook.from_path(folder / "regions.xlsx").get_sheet_by_index(0, load_merged_cells=False).to_python()
        == expected
    )
    assert run()["added"] == 0
    with closing(sqlite3.connect(folder / "crm.db")) as crm:
        added = crm.execute("select email, name, region from customers where id > 50 order by email").fetchall()
    assert added == sorted(
        (email, name, at or "UNKNOWN") for email, (name, at, _) in truth.items() if email not in known
    )
