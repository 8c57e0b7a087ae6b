"""Prompts -> sampled tokens -> scores -> experience."""
