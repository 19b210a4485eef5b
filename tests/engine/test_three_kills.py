"""A CSV file through `run`, three kills and `resume`. CHAINSTAY_TEST_ROWS=100000 gives the full-size trial."""

import csv
import os
from collections import Counter

import pytest

from tests.support import npm
from tests.support.flows import called, each, flow
from tests.support.project import until

ROWS = int(os.environ.get("CHAINSTAY_TEST_ROWS", "6000"))
EVERY = 4
"""One row in this many is written too."""


@pytest.mark.timeout(900)
async def test_every_row_is_there_in_order_and_none_is_written_twice(idle_project, ledger):
    project = idle_project
    command, *args = npm.everything_command()
    echo = each("echo", "echo", connection="everything", arguments={"message": "{{ row.id }}"})
    write = each("write", "create", where=f"row.id | int % {EVERY} == 0", continue_on_error=True, needs=[])
    both = flow(ledger, echo, write, output="{{ steps.echo.rows }}")
    both["connections"]["everything"] = {"command": command, "args": args}
    (project.directory / "in.csv").write_text("".join(f"{line}\n" for line in ["id", *range(ROWS)]))
    run_id = project.settings.task_queue

    process = project.spawn("run", project.write(both), "--rows", "in.csv", "--id", run_id)
    for share in (0.05, 0.15, 0.25):
        await until(lambda: (ledger.directory / "ledger.jsonl").read_text().count("\n") > share * ROWS / EVERY, 300)  # noqa: B023
        process.kill()
        process.wait()
        process = project.spawn("resume", run_id, "--out", "out.csv")
    _, said = process.communicate()
    assert process.returncode == 0, said

    with (project.directory / "out.csv").open() as file:
        assert [(row["id"], row["echo"]) for row in csv.DictReader(file)] == [
            (str(n), f"Echo: {n}") for n in range(ROWS)
        ]
    written = Counter(called(ledger, "create"))
    unknown = {int(row["id"]) for row in await project.rows_so_far(run_id) if not row["_success"]}
    assert max(written.values()) == 1 and len(unknown) <= 3 * 4 * 8
    assert written.keys() | unknown == set(range(0, ROWS, EVERY))
