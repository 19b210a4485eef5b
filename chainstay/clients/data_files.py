"""Files that a flow names, in the worker's data folder."""

from pathlib import Path

from chainstay.clients.tables.writing import replacing
from chainstay.errors import ChainstayError


def data_path(folder: Path, text: str, *, from_data: bool) -> Path:
    """The author may name any file. Data may name one only inside the folder, links resolved."""
    if "\0" in text:
        raise ChainstayError("invalid_arguments", "A path cannot hold a NUL character.")
    path = (folder / text).resolve()
    if from_data and not path.is_relative_to(folder.resolve()):
        raise ChainstayError(
            "blocked", f"The path {text!r} comes from data and leaves the data folder, which CHAINSTAY_DATA sets."
        )
    if path.is_dir():
        raise ChainstayError("invalid_arguments", f"The path {text!r} names a folder, not a file.")
    return path


def save(path: Path, content: bytes) -> int:
    """The file appears whole or not at all. Blocks."""
    try:
        with replacing(path) as file:
            return file.write(content)
    except OSError as error:
        message = f"{path} cannot be written ({error.strerror or error}). Check the path and the disk."
        raise ChainstayError("invalid_input", message) from None
