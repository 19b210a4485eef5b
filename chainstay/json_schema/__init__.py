"""Converting values by a JSON Schema, and validating them."""
