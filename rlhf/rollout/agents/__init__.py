"""Runs a user's own agent against an OpenAI-compatible endpoint. Start reading at `runner.py`."""
