"""Carries what an earlier release left in Temporal over to this one."""
