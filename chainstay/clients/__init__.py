"""The outside world: MCP, Claude, HTTP, JavaScript, SQL and table files. Nothing here knows of runs."""
