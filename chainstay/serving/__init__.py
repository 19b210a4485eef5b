"""Serves flows as MCP tools."""
