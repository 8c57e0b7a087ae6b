"""The commands that do not train, one per file."""
