"""The outside world: MCP, Claude, HTTP, JavaScript and table files. Nothing here knows of runs."""
