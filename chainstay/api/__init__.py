"""What a user's own Python code calls, beside the plugin and `Runs`."""
