"""The `chainstay` command."""
