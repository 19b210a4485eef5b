"""The console: one Starlette application, on the same `Runs` as the commands."""
