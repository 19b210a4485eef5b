"""A table that comes in a form, with the fields that settle what its file leaves open."""

import hashlib
import re
import shutil
from pathlib import Path
from typing import Any

from starlette.datastructures import FormData, UploadFile

from chainstay.errors import ChainstayError
from chainstay.web.bodies import text

READING: dict[str, tuple[str, dict[str, str]]] = {
    "sheet": ("Sheet", {}),
    "encoding": ("Encoding", {}),
    "decimal": ("Decimal mark", {".": "Point, as in 1.5", ",": "Comma, as in 1,5"}),
    "dates": ("Dates", {"dmy": "Day first (dmy)", "mdy": "Month first (mdy)"}),
    "totals": ("Totals", {"keep": "Keep them as rows", "drop": "Drop them"}),
    "hidden": ("Hidden rows and columns", {"keep": "Read them too"}),
}
"""Each field's label and choices. One with no choices takes any text."""
_OPTION = re.compile(rf"`--({'|'.join(READING)})(?: ([^`]+))?` \(`[^`]+` on read_table\)")


def reading_options(form: FormData) -> dict[str, Any]:
    for name, (label, choices) in READING.items():
        if choices and text(form, name) not in ("", *choices):
            raise ChainstayError("invalid_input", f"{label} takes {' or '.join(map(repr, choices))}.")
    return {name: text(form, name) or None for name in READING}


def save_upload(form: FormData, folder: Path) -> tuple[Path | None, str]:
    """Under its own name, which says its format and is in the messages about it. Gives its digest too. Blocks."""
    upload = form.get("rows")
    if not (isinstance(upload, UploadFile) and upload.filename):
        return None, ""
    name = "".join(each if each.isprintable() and each not in "/\\" else "_" for each in upload.filename[-60:])
    path = folder / (name.lstrip(".") or "rows")
    with path.open("w+b") as file:
        shutil.copyfileobj(upload.file, file)
        file.seek(0)
        return path, hashlib.file_digest(file, "sha256").hexdigest()


def for_the_form(message: str, folder: str) -> str:
    """What the reader says of a file, naming the form's fields in place of the command's options."""

    def field(option: re.Match[str]) -> str:
        label, choices = READING[option[1]]
        chosen = f": {choices[option[2]]}" if option[2] in choices else ""
        return f"“{label}{chosen}” (under “How to read the table”)"

    return _OPTION.sub(field, message.replace(f"{folder}/", ""))
