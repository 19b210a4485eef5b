"""`read_table` over a folder of files."""

import pytest

from tests.support.flows import each, flow


def read(path, **fields):
    return {"id": "read", "type": "read_table", "path": path, **fields}


@pytest.fixture
def inbox(project):
    (folder := project.directory / "inbox").mkdir()
    (folder / "a.csv").write_text("id\n" + "".join(f"{number}\n" for number in range(700)))
    (folder / "b[1].CSV").write_text("id;price\n1.250;12,50\n")
    (folder / "c.csv").write_text("id\n")
    for name in (".hidden.csv", "~$a.csv", "notes.txt"):
        (folder / name).write_text("")
    return folder


@pytest.mark.parametrize(
    "step", [read("inbox/*.csv"), read("inbox/{{ row }}", for_each=["a.csv", "b[1].CSV", "c.csv"])], ids=["*", "each"]
)
async def test_the_files_make_one_table_and_each_keeps_its_notation(project, ledger, inbox, step):
    save = each("save", "create", over="steps.read.rows", where="row.price is not none")
    rows = (await project.run(flow(ledger, step | {"file_column": "file"}, save))).output["rows"]
    assert [(row["id"], row["file"]) for row in rows] == [(str(n), "a.csv") for n in range(700)] + [
        ("1.250", "b[1].CSV")
    ]
    assert [call["arguments"] for call in ledger.calls("create")] == [{"id": 1250}]


async def test_a_bad_file_is_one_failed_row_and_a_retry_reads_only_that(project, inbox):
    step = read("inbox/{{ row.name }}", for_each=[{"name": "d.csv"}, {"name": "b[1].CSV"}], continue_on_error=True)
    record = await project.run(flow(None, step))
    bad, good = record.output["rows"]
    assert (bad["name"], bad["_error_code"], record.output["failed"]) == ("d.csv", "invalid_input", 1)
    (inbox / "b[1].CSV").unlink()
    (inbox / "d.csv").write_text("id\nx\n")
    assert (await project.retry(record.id)).output["rows"] == [{"id": "x", "_success": True}, good]


async def test_the_other_modes(project, inbox):
    row, step = {"id": "1.250", "price": "12,50"}, read("inbox/{{ row }}", for_each=["b[1].CSV"])
    named = {"value": "b[1].CSV", "_success": True}
    assert (await project.run(flow(None, step | {"mode": "merge", "into": "got"}))).output["rows"] == [
        named | {"got": [row]}
    ]
    assert (await project.run(flow(None, step | {"mode": "append"}))).output["rows"] == [
        named,
        row | {"_success": True},
    ]


async def test_data_makes_no_pattern_and_stays_in_the_data_folder(project, inbox, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "own.csv").write_text("id\n1\n")
    assert (await project.run(flow(None, read("inbox/{{ input }}")), "*.csv")).error.code == "invalid_input"
    (inbox / "link.csv").symlink_to(outside)
    assert (await project.run(flow(None, read("{{ input }}/*.csv")), "inbox")).error.code == "blocked"
    assert "no folder" in (await project.run(None, "inbx")).error.message
    assert (await project.run(flow(None, read("inbox/*.xlsx")))).output == {"rows": []}
    assert "has a column 'id'" in (await project.run(flow(None, read("inbox/a.csv", file_column="id")))).error.message
