"""Finding, keeping and redacting credentials."""
