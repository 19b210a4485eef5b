"""One SELECT over tables, on DuckDB. `client` runs in the worker; only its child process imports DuckDB."""
