import json
import uuid

import pytest
from click.testing import CliRunner

from chainstay.cli.commands.convert import convert
from chainstay.errors import ChainstayError
from chainstay.formats.loading import read_flow
from chainstay.nodes import NODES


@pytest.fixture
def both(project):
    """Saves a file and its conversion, and gives a function that runs them both and checks that they agree."""

    def prepare(document):
        original = project.write(document, f"original-{uuid.uuid4().hex[:6]}")
        name = read_flow(original, NODES).checked().name
        converted = CliRunner().invoke(convert, [str(original)], catch_exceptions=False).stdout
        project.write(converted.replace(f"name: {name}\n", f"name: {name}-converted\n", 1), f"{name}-converted")

        async def run(given=None, **options):
            first = await project.run(None, given, name=name, **options)
            second = await project.run(None, given, name=f"{name}-converted", **options)
            assert (second.status, second.output) == (first.status, first.output), (first.error, second.error)
            return first

        return run

    return prepare


@pytest.fixture
def refusal(tmp_path):
    """The message that a file is refused with."""

    def read(content, name="flow.json"):
        path = tmp_path / name
        text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        with pytest.raises(ChainstayError) as caught:
            read_flow(path, NODES).checked()
        assert caught.value.code == "invalid_flow"
        return caught.value.message.replace(f"{tmp_path}/", "")

    return read
