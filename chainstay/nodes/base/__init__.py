"""The fields that several node types share."""
