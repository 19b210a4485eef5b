"""The outside world: MCP servers, Claude, HTTP, JavaScript, table files and blobs."""
