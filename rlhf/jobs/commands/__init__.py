"""The commands that train nothing, one to a file."""
