"""The manual's examples and links, and the example flows."""

import re
from pathlib import Path

import pytest

from chainstay.formats.loading import read_flow
from chainstay.nodes import NODES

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
    ("name", "output"), [("flows-0", "Hello, world has 12 characters"), ("flows-1", {"message": "Accepted"})]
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
