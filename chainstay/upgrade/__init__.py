"""Carries what an earlier release left in Temporal over to this one. "Format 1" is the stored data of release 0.1.0."""
