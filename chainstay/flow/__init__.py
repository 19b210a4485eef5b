"""What a flow is: its model, templates, errors and the messages that pass through Temporal."""
