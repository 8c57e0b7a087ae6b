"""A run's outputs: console, run folder, trackers, report, model card and the Hub."""
