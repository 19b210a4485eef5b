"""What the activities share: the call pipeline, the row scheduler and the write ledger."""
