"""The manual's examples and links, and the example flows."""

import re
import runpy
import shlex
from pathlib import Path

import click
import pytest

from chainstay.cli.main import chainstay
from chainstay.formats.loading import read_flow
from chainstay.json_values import as_text
from chainstay.nodes import NODES
from chainstay.templates.filters import FILTERS
from chainstay.templates.render import render

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": text
    for page in PAGES
    for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
    if re.search("^steps:", text, re.MULTILINE) and page.name != "python.md"  # That page has node types of its own.
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_flow_in_the_docs_is_valid(tmp_path, name):
    path = tmp_path / "example.yaml"
    path.write_text(EXAMPLES[name])
    assert read_flow(path, NODES).checked().steps


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("flows-0", "Hello, world has 12 characters"),
        ("flows-1", {"message": "Accepted"}),
        ("templates-0", {"count": 7, "label": "Parts: Bolt, Nut", "region": "eu"}),
    ],
)
async def test_the_examples_that_need_no_server_run(project, name, output):
    flow = project.runs.runtime.catalog.at(project.write(EXAMPLES[name]))
    assert (await project.wait((await project.runs.start(flow)).id)).output == output


async def test_the_table_example_runs(project, ledger):
    text = EXAMPLES["tables-0"].replace("select: intelligence", "select: text")
    changes = {"https://mcp.acme.example/mcp": ledger.url, "${ACME_TOKEN}": "made-up", "{domain:": "{text:"}
    for old, new in changes.items():
        text = text.replace(old, new)
    for name in ("get_company", "create_lead"):
        ledger.fault(add_tool=name)
    rows = [{"Domain": "a.example", "employees": 80}, {"Domain": "b.example", "employees": 5}]
    record = await project.run(text, rows=rows)
    assert [call["arguments"] for call in ledger.calls("create_lead")] == [{"text": "a.example"}]
    assert len(record.output) == 2


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "llms.txt"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_options_that_it_shows_exist(page):
    for line in re.findall(r"(?m)(?:^|`|\$ )chainstay ([a-z][^`\n]*)", page.read_text()):
        command, words = chainstay, shlex.split(line, comments=True)
        while isinstance(command, click.Group) and words:
            command = command.get_command(None, words.pop(0))
            assert command, line
        known = {name for each in command.params for name in each.opts}
        assert {word for word in words if re.match("--?[a-z]", word)} <= known, line


def test_every_filter_is_listed_and_gives_what_is_shown():
    page = (ROOT / "docs/templates.md").read_text()
    assert [name for name in FILTERS if len(name) > 1 and not re.search(f"`{name}[`(]", page)] == []
    examples = re.findall(r"(?m)^\| `.*? \| `([^`]*)`.*? \| `([^`]*)`.* \|$", page)
    assert len(examples) == 9
    for example, shown in examples:
        assert as_text(render("{{ " + example.replace(r"\|", "|") + " }}", {})) == shown


def test_the_functions_on_a_rows_way_exist():
    links = re.findall(r"\]\((\.\./\S+\.py)\) ((?:`\w+`(?:, )?)+)", (ROOT / "docs/architecture.md").read_text())
    named = [(path, name) for path, names in links for name in re.findall(r"\w+", names)]
    assert len(named) > 20
    assert [(path, name) for path, name in named if f"def {name}(" not in (ROOT / "docs" / path).read_text()] == []


def test_llms_txt_is_current():
    current = runpy.run_path(ROOT / "scripts/llms_txt.py")["llms_txt"]()
    assert (ROOT / "llms.txt").read_text() == current, "Run: python scripts/llms_txt.py"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
