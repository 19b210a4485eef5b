"""Resolving a connection, and its policy, pause, rate limit and sessions."""
