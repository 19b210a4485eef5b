"""How a flow is walked, by the workflow or, for a table's rows, inside an activity. It is deterministic."""
