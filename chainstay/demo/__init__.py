"""The server and the flow of `chainstay demo`."""

CUSTOMERS = 40
UNANSWERED = range(21, 25)
"""The requests that the server never answers: one for each of the flow's four lanes."""
LOST = UNANSWERED[-1:]
"""Those of them that it does not act on either."""
