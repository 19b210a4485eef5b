import pytest

from chainstay.errors import suggest

KNOWN = ["run", "runs", "status", "start", "retry", "get_user", "delete_user", "list_items", "Name", "run"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("rnu", "run"), ("stauts", "status"), ("name", "Name"), ("get_usr", "get_user"), ("list", "list_items")],
)
def test_a_slip_gets_the_name_that_was_meant(typed, meant):
    assert suggest(typed, KNOWN, "names").startswith(f"Did you mean {meant!r}? Known names: run, runs, status")


@pytest.mark.parametrize("typed", ["create_user", "stop", "reset", "x", ""])
def test_an_unlike_name_gets_no_guess(typed):
    assert suggest(typed, KNOWN, "names").startswith("Known names")


def test_a_plural_gets_its_singular():
    assert suggest("retries", ["retry", "route"], "fields").startswith("Did you mean 'retry'?")


def test_nothing_is_said_twice():
    assert suggest("acm", ["acme", "acme"], "names") == "Did you mean 'acme'?"
    assert suggest("acme", ["acme"], "names") == "Known names: acme."
