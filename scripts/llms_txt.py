"""Writes llms.txt from the manual: the pages that a flow's author needs in full, and a link to each of the others."""

import posixpath
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
IN_FULL = "flows templates connections tables table-files loops sql writes claude governance webhooks events nodes"
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?!https?:)([^)#]*)(#[^)]*)?\)", re.DOTALL)


def llms_txt() -> str:
    readme = (ROOT / "README.md").read_text()
    title, summary = readme.split("\n\n")[:2]
    pages = [f"docs/{name}.md" for name in IN_FULL.split()]
    listed = re.findall(r"^\| (\[.*?\]\((.*?)\)) \| (.*) \|$", readme, re.MULTILINE)
    parts = [
        title,
        "> " + " ".join(summary.split()),
        "This is the part of the manual that you need to write a flow. Check a flow with `chainstay check FILE --live`,"
        "\nand take a server's tools and arguments from `chainstay tools CONNECTION`.",
        *map(_as_section, pages),
        "## Optional",
        "\n".join(f"- {link}: {covers}" for link, path, covers in listed if path not in pages),
    ]
    return "\n\n".join(parts) + "\n"


def _as_section(path: str) -> str:
    """The page with its headings one level down, and its links from the repository's root."""

    def from_root(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        return f"]({posixpath.normpath(f'docs/{found[1]}') if found[1] else path}{found[2] or ''})"

    text = _CODE_OR_LINK.sub(from_root, (ROOT / path).read_text().strip())
    return re.sub(r"(?ms)(^```.*?^```)|^#", lambda found: found[1] or "##", text)


if __name__ == "__main__":
    (ROOT / "llms.txt").write_text(llms_txt())
