"""The implementations of `LanguageModel`: packed, padded and encoder-decoder."""
