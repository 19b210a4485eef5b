"""Prompts, conversations and requests, for the steps that ask Claude."""
