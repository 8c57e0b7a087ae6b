"""Reading a model from a folder, the Hub, a checkpoint or memory, and writing its weights."""
