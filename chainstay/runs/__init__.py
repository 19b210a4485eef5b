"""Starting, following and settling runs: what the commands and the Python API share."""
