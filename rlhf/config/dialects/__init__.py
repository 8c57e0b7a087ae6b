"""Translates trlx's and Open-Assistant's configs. The rest of the toolkit knows only the native keys."""
