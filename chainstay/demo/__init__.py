"""The server and the flow of `chainstay demo`."""

CUSTOMERS = 40
UNANSWERED = range(21, 25)
"""The invoices that the server records and never confirms: one for each of the flow's four lanes."""
