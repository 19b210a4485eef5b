"""The messages that cross Temporal, and a run's record."""
