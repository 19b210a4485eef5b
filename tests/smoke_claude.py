"""Tries both Claude steps against the real API, which costs a few cents and sends it this file's prompts.

    ANTHROPIC_API_KEY=... python tests/smoke_claude.py [--batch]

With --batch it also sends a message batch, which may take hours.
It uses the public DeepWiki MCP server, a scratch home and a Temporal server of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SERVER = {
    "name": "wiki",
    "url": "https://mcp.deepwiki.com/mcp",
    "tool_configuration": {"allowed_tools": ["read_wiki_structure"]},
    "read_only": ["*"],
}
PROMPT = "Use your tool to look up temporalio/sdk-python, and name one of its documentation topics."
SECRET = {"id": "secret_number", "description": "Gives the secret number.", "javascript": "return 4217"}
BATCH = {"id": "batch", "type": "agent", "via": "batch", "for_each": [2, 3], "prompt": "Square {{ row }}."}
FLOW = {
    "max_total_tokens": 100_000,
    "steps": [
        {"id": "connector", "type": "mcp_message", "prompt": PROMPT, "servers": [SERVER], "via": "connector"},
        {"id": "worker", "type": "mcp_message", "prompt": PROMPT, "servers": [SERVER], "via": "worker"},
        {
            "id": "agent",
            "type": "agent",
            "prompt": "What is the secret number?",
            "tools": [SECRET],
            "output_schema": {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
        },
        *[BATCH] * ("--batch" in sys.argv),
    ],
    "output": "{{ steps }}",
}


def main():
    if not os.environ.get("ANTHROPIC_API_KEY"):
        sys.exit("Set ANTHROPIC_API_KEY to run this.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "smoke.json").write_text(json.dumps(FLOW))
        command = [sys.executable, "-m", "chainstay", "run", "smoke.json"]
        env = os.environ | {"CHAINSTAY_HOME": f"{folder}/home"}
        run = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=False)
    if run.returncode:
        sys.exit(run.returncode)
    steps = json.loads(run.stdout)
    if batch := steps.pop("batch", None):
        assert batch["succeeded"] == 2, batch
    for name, output in steps.items():
        assert output["text"] and output["events"], f"{name} streamed no text"
        assert any(not call["is_error"] for call in output["tool_calls"]), f"{name} used no tool"
    assert steps["agent"]["data"] == {"number": 4217}, steps["agent"]["data"]
    print("Both steps work against the API.")


if __name__ == "__main__":
    main()
