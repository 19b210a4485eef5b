"""What a flow is: its steps, their order and its connections."""
