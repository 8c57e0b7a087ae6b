"""Reads rows from a file, a folder or the Hub."""
