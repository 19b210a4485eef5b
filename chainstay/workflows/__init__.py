"""Deterministic code: everything here is replayed from history."""
