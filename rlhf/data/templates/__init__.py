"""Tokenizes conversations through a chat template, and parses the tool calls in a reply."""
