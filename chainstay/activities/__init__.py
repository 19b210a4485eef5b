"""Temporal activities, one to a file. A node type's file also holds its `prepare`."""
