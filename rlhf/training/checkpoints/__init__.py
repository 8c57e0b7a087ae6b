"""A run's saved state: its files, its way to and from the ranks, and where a run starts."""
