"""Temporal's development server, for when no other is configured."""
