"""The handlers, a file for each page."""
