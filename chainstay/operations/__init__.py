"""Running a fleet: the deployed worker, its store, what it shows of itself, schedules and pruning."""
