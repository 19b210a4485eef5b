"""Talking to MCP servers: pooled sessions, over connections that know whether a call was sent."""
