"""Files into flows: one reader per format."""
