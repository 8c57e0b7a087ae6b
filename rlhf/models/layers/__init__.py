"""The parts of a model that we replace or run ourselves."""
