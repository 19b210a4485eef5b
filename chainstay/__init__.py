"""Durable chains of MCP tool calls and Claude prompts on Temporal."""
