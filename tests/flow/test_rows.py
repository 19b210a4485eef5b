from collections import Counter

import pytest
from pydantic import ValidationError

from chainstay.flow import rows
from chainstay.nodes.script import Script
from chainstay.nodes.set_values import SetValues

ROW = {"email": "ADA@X.IO", "qty": "2", "note": None}
VALUE = {"email": "ada@x.io", "qty": 2, "note": "new"}


def script(**fields):
    return Script(id="s", javascript="", for_each="{{ rows }}", **fields)


def test_set_overwrites():
    step = SetValues(id="s", values={}, for_each="{{ rows }}")
    assert repr(rows.merged(ROW, step, VALUE)) == repr(VALUE | {"_success": True})
    assert rows.merged(ROW, step, {"email": None})["email"] is None


@pytest.mark.parametrize(("read", "columns"), [("email", ["Email"]), ("Email", ["Email", "email"])])
def test_set_overwrites_the_column_that_it_read_by_that_name(read, columns):
    step = SetValues(id="s", values={"email": f"{{{{ row.{read} | lower }}}}"}, for_each="{{ rows }}")
    row = rows.merged({"Email": "ADA"}, step, {"email": "ada"})
    assert (list(row), row[columns[-1]]) == ([*columns, "_success"], "ada")


def test_merge_diverts_what_differs_and_counts_it():
    diverted = Counter()
    for _ in range(2):
        row = rows.merged(ROW, script(), VALUE, diverted)
    assert row == ROW | {"s_email": "ada@x.io", "note": "new", "_success": True}
    [note] = rows.diversion_notes(diverted)
    assert note.startswith("2 values differed from the filled column 'email' and went to 's_email'")


@pytest.mark.parametrize(("overwrite", "qty"), [(True, 2), (["email"], "2"), ("email", "2")])
def test_overwrite_replaces_the_cells_but_never_a_marker(overwrite, qty):
    row = rows.merged(ROW, script(overwrite=overwrite), VALUE | {"_success": False})
    assert row == VALUE | {"qty": qty, "s__success": False, "_success": True}


def test_overwrite_needs_a_merge():
    with pytest.raises(ValidationError, match="no effect under `mode: append`"):
        script(overwrite=True, mode="append")


@pytest.mark.parametrize("mark", [False, 0, 0.0, "false", "False", " FALSE ", "0", "no", "0.0", "FALSCH", "ЛОЖЬ"])
def test_any_false_marks_a_failed_row(mark):
    assert rows.has_failed({"_success": mark})


@pytest.mark.parametrize("mark", [True, 1, "True", "1", None, "", []])
def test_other_marks_do_not(mark):
    assert not rows.has_failed({"_success": mark})
