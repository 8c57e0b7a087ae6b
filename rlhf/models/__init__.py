"""Hugging Face models as policies, references and scorers."""
